"""`make gpu-check`: measures the GPU paths that need no Ray, vLLM, network or download.

Each part runs in a process of its own, so that a crash, a hang or a broken CUDA context ends only
that part.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARTS = [
    "model",
    "memory",
    "learner",
    "kernels",
    "decode",
    "graphs",
    "gap",
    "recovery",
    "reward",
    "reward_lora",
    "ppo",
]
SECONDS_IN_ALL = 465
SECONDS_KEPT_FOR_A_PART = 30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS[1:])}")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS[1:])}")
    parts = [part for part in PARTS if part in ["model", *(given.parts or PARTS)]]
    began, failed = time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="headrace-gpu-check-") as folder:
        for number, part in enumerate(parts, 1):
            left = SECONDS_IN_ALL - (time.monotonic() - began)
            limit = left - SECONDS_KEPT_FOR_A_PART * (len(parts) - number)
            if problem := run(part, given.device, folder, limit):
                print(f"\nFAILED {part}: {problem}", flush=True)
                failed.append(part)
            if failed == ["model"]:
                sys.exit("\nNo other part can run without the device and the model.")
    summary = f"FAILED: {', '.join(failed)}" if failed else "Every part passed"
    print(f"\n{summary} ({time.monotonic() - began:.0f} s).")
    sys.exit(bool(failed))


def run(part, device, folder, limit):
    """Returns what went wrong, if anything did. Its figures go straight to our output."""
    command = [sys.executable, "-u", Path(__file__).with_name("parts.py"), part, device, folder]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    log = Path(folder, f"{part}.log")
    with log.open("w") as errors:
        try:
            status = subprocess.call(command, stderr=errors, env=environment, timeout=limit)
        except subprocess.TimeoutExpired:
            status = f"none within {limit:.0f} s"
    last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
    return f"exit status {status}\n{last_lines}" if status else None


if __name__ == "__main__":
    main()
