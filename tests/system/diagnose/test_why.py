"""Logs of many megabytes, and the `why` command in a process of its own."""

import json
import random
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest

import faults
from headrace.diagnose.advice import DiagnosisOptions
from headrace.diagnose.diagnosis import diagnose
from headrace.diagnose.scan import scan_file
from real_logs import PROGRESS, crash, logged

JUNK = {
    "ordinary lines": lambda: PROGRESS.encode() * 200_000,
    "a recurring error": lambda: (logged() + PROGRESS * 3).encode() * 5000,
    "binary": lambda: random.Random(0).randbytes(12 << 20),
    "one line": lambda: b"x" * (12 << 20),
    "a progress bar": lambda: b"\r 10%|##   | 1/10" * 700_000,
}


@pytest.mark.parametrize("junk", JUNK)
def test_a_cause_in_the_middle_of_junk_is_found_in_little_memory(tmp_path, junk):
    log, filler = tmp_path / "big.log", JUNK[junk]()
    child = crash("in_child(faults.jam, lambda: None)").encode()
    log.write_bytes(b"\n".join([filler, child, filler, crash("give_up()").encode()]))
    tracemalloc.start()
    try:
        failure = diagnose([scan_file(log, time.monotonic() + 200)], DiagnosisOptions())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert failure.cause.type == "FlywheelJamError"
    assert peak < 10 << 20
    assert len(str(failure)) < 2000


def command(*arguments, **options):
    program = Path(sys.executable).with_name("headrace")
    return subprocess.run([program, "why", *arguments], capture_output=True, text=True, **options)


def test_the_command_reads_standard_input_and_prints_the_record():
    done = command("-", "--json", input=crash("gpu_is_taken()"))
    record = json.loads(done.stdout)
    assert done.returncode == 0
    assert {"kind", "role", "node", "phase", "evidence", "fix", "log"} < set(record)
    assert record["cause"]["message"] == faults.FREE_MEMORY


def test_the_command_takes_the_latest_ray_session_and_leaves_rays_own_logs_out(tmp_path):
    logs = tmp_path / "ray/session_latest/logs"
    logs.mkdir(parents=True)
    (logs / "raylet.out").write_text("fine\n")
    (logs / "dashboard.log").write_text(crash("jam()"))
    (logs / "worker-aa-01-7.err").write_text(":actor_name:Engine\n" + crash("gpu_is_taken()"))
    (logs / "worker-bb-01-8.err").write_text(crash("give_up('Connection reset by peer')"))
    printed = command(env={"RAY_TMPDIR": str(tmp_path)}).stdout
    assert printed.startswith("Engine failed\n  cause  ValueError: Free memory")


@pytest.mark.parametrize(("name", "message"), [("absent", "no such file"), (".", "holds no logs")])
def test_the_command_exits_2_for_what_it_cannot_read(tmp_path, name, message):
    done = command(tmp_path / name)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
