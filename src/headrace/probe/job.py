"""Checking a job, fitting it to this machine, and running its workload's probe."""

import ctypes
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

from headrace.checkpoint.resume import initial_checkpoint, require_same_meaning
from headrace.checkpoint.warm_start import with_warm_start
from headrace.checks.check import Checklist
from headrace.config import Config
from headrace.config.evaluation import EvalConfig
from headrace.config.root import resolved, user_code
from headrace.config.run import CheckpointConfig
from headrace.diagnose.diagnosis import diagnose
from headrace.diagnose.exceptions import event_of
from headrace.diagnose.failure import RunError
from headrace.errors import InputError
from headrace.llm.rewards.loading import own_limit
from headrace.posix import prefer_huge_pages
from headrace.probe.layout import in_this_process
from headrace.probe.report import ProbeReport, progress
from headrace.sandbox.code_upload import frozen
from headrace.watchdog import heartbeat
from headrace.watchdog.postmortem import ON_THIS_NODE, with_notes
from headrace.watchdog.watched import DeadlineExceeded, WatchedProcess
from headrace.workloads import check_job, workload_of


def probe_job(job: Config) -> ProbeReport:
    """Probe a job. Raises `InputError` and `RunError` where training would."""
    job, notes = with_warm_start(resolved(job))
    try:
        with frozen(user_code(job)), _watched():
            report = _probe_mix(job) if job.llm and job.llm.mix else _probe(job)
        report.notes += notes
        return report
    except (InputError, RunError):
        raise
    except DeadlineExceeded as hang:
        raise RunError(replace(hang.failure, log=None)) from None
    except Exception as error:
        failure = diagnose([], ON_THIS_NODE, event_of(error))
        raise RunError(with_notes(failure, error, heartbeat.last_context())) from error


@contextmanager
def _watched() -> Iterator[None]:
    """Run under a watchdog, which explains a hang or a crash, and keep stdout free of prints."""
    own_folder = Path(tempfile.mkdtemp(prefix="headrace-driver-"))  # the watchdog removes this
    with tempfile.TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as folder:
        process = WatchedProcess("driver", own_folder, Path(folder, "log"), Path(folder, "failure"))
        with closing(process), process.watched(), redirect_stdout(sys.stderr):
            yield
            if sys.platform != "win32":  # a simulator written in C may have text in its buffer
                ctypes.CDLL(None).fflush(None)


def _probe_mix(job: Config) -> ProbeReport:
    """Probe each source as a job of its own, after checking them together."""
    assert job.llm is not None
    workload_of(in_this_process(job)[0])
    report = ProbeReport()
    for name, llm in job.llm.sources.items():
        progress(f"probing the source {name}")
        alone = {
            "llm": llm.model_copy(update={"rate_limit": own_limit(llm)}),
            "eval": EvalConfig(pass_reward=job.eval.pass_reward),
            "checkpoint": CheckpointConfig(init_from=job.checkpoint.init_from),
        }
        report.add_source(name, _probe(job.model_copy(update=alone)))
    return report


def _probe(job: Config) -> ProbeReport:
    progress("checking the job")
    config, notes = in_this_process(job)
    checklist = Checklist(config.checks.skip)
    load = check_job(config, checklist)
    checklist.require()
    start = initial_checkpoint(config)
    prefer_huge_pages()
    workload = load(start)
    checklist.require()
    assert workload is not None
    if start:
        require_same_meaning(start, workload.identity())
    notes += [f"{check.found}; {check.fix}" for check in checklist.having("warn")]
    report = ProbeReport(notes=[*dict.fromkeys(notes + workload.notes)])
    # These import torch, and one of them transformers, which the other does not need.
    if config.gym:
        from headrace.probe.gym import probe_gym

        probe_gym(config, workload, report)
    else:
        from headrace.probe.llm.job import probe_llm

        probe_llm(job, config, workload, start, report)
    return report
