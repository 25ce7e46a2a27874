"""An environment that answers every reply with a short message, and never ends an episode."""

import zlib


class Env:
    def reset(self, row):
        pass

    def step(self, message):
        number = zlib.crc32(message["content"].encode()) % 1000
        return f"That gave {number}, which is not the answer yet. Please try again.", 0, False
