"""An OpenAI-compatible server on loopback that plays a judge, with a rate limit and failures."""

import json
import math
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "the-key-of-the-mock-judge"
_COMPLETION = re.compile(r'(?s)<completion-(\w+)(?: id="(\d+)")?>\n(.*?)\n</completion-\1>')


def digits(text):
    return min(sum(map(str.isdigit, text)), 10)


def count_digits(body):
    """Reply as an obedient judge whose rubric pays a point for each digit."""
    verdicts = [
        {"id": int(number or 1), "reason": f"{digits(text)} digits", "score": digits(text)}
        for _, number, text in _COMPLETION.findall(body["messages"][-1]["content"])
    ]
    return f"```json\n{json.dumps({'scores': verdicts} if verdicts[1:] else verdicts[0])}\n```"


class MockJudge(ThreadingHTTPServer):
    """Answers 429 past `per_second`, and 500 to every `fail_every`th request that it admits."""

    request_queue_size = 256

    def __init__(self, per_second=math.inf, fail_every=None, reply=count_digits):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.per_second, self.fail_every, self.reply = per_second, fail_every, reply
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"
        self.settings = {
            "base_url": self.base_url,
            "model": "m",
            "api_key": KEY,
            "rubric": "Digits",
        }
        self.keys, self.statuses, self._admitted = [], [], []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def status_for(self, path, key, body):
        with self._lock:
            self.keys.append(key)
            self.statuses.append(status := self._status(path, key, body))
        return status

    def _status(self, path, key, body):
        if key != f"Bearer {KEY}":
            return 401
        if path != "/v1/chat/completions" or body["model"] != "m":
            return 404
        now = time.monotonic()
        if sum(now - at < 1 for at in self._admitted) >= self.per_second:
            return 429
        self._admitted.append(now)
        return 500 if self.fail_every and len(self._admitted) % self.fail_every == 0 else 200


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Authorization"]
        status = self.server.status_for(self.path, key, body)
        answer = {"error": {"message": f"refused, with {key}"}}
        if status == 200:
            message = {"role": "assistant", "content": self.server.reply(body)}
            answer = {"choices": [{"message": message, "finish_reason": "stop"}]}
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
