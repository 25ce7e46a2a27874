"""The real loop around fake actors and a toy workload, with no Ray and no other process."""

import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

from headrace import Config, RunError
from headrace.checkpoint.manager import CheckpointManager
from headrace.checkpoint.rundir import RunDirectory
from headrace.config.root import to_toml
from headrace.core.schedule import Outcome
from headrace.core.types import Group, Task, TrainResult
from headrace.diagnose.failure import Cause, Failure
from headrace.loop.context import RunContext
from headrace.loop.launcher import WorkerLauncher
from headrace.loop.loop import Loop
from headrace.runtime.gpus import GpuAssignment
from headrace.runtime.roles import with_factories
from headrace.runtime.weights import Weights
from headrace.runtime.worker import NodeCores
from headrace.telemetry.jsonl import read_jsonl


def eventually(condition, timeout_s=20):
    """Wait for another thread. The timeout only ends a test that has already failed."""
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, "the condition never came true"
        time.sleep(0.002)
    return value


def killed(name, signal="SIGKILL"):
    return RunError(Failure("signal", f"{name} died", name, cause=Cause(signal, "it was killed")))


class ToyRole:
    max_threads, notes, threads = None, (), None

    def set_threads(self, count):
        self.threads = count

    def close(self):
        pass


class ToyRollout(ToyRole):
    """Finishes every task at once, unless the workload holds it back."""

    dtype, version = torch.float32, None

    def __init__(self, workload):
        self.workload, self.tasks, self.cancelled = workload, {}, []

    @property
    def busy(self):
        return bool(self.tasks.keys() - self.workload.held)

    def submit(self, tasks):
        assert self.version is not None, "a task arrived before any weights"
        self.tasks |= dict.fromkeys(tasks, self.version)

    def cancel(self, ids):
        self.cancelled += ids
        self.tasks = {id_: version for id_, version in self.tasks.items() if id_ not in ids}

    def load_weights(self, weights):
        self.version = weights.version

    def sleep(self):
        pass

    def advance(self):
        flat = self.workload.flat
        return [
            Group(
                id=id_,
                outcome=Outcome.ZERO_VARIANCE if id_ in flat else Outcome.GRADIENT,
                oldest_version=self.tasks.pop(id_),
                rewards=[float(self.version)],
                payload=None,
            )
            for id_ in sorted(self.tasks.keys() - self.workload.held)
        ]

    def pop_wait_times(self):
        return {}


class ToyLearner(ToyRole):
    update_began = False

    def __init__(self, workload, ranks, start):
        self.workload, self.version = workload, start.step if start else 0

    def prepare(self, groups):
        self.update_began = False
        self.workload.batches.append([group.id for group in groups])

    def train(self, lr):
        self.update_began = True
        self.version += 1
        return TrainResult({})

    def weights(self, dtype, channels=(), *, force=False):
        return Weights(self.version, None, dtype, {})

    def model_files(self, snapshot):
        version = self.version
        yield lambda folder: (folder / "model").write_text(str(version))

    def optimizer_files(self, snapshot):
        return iter([])


class ToyWorkload:
    groups_per_step, replace_zero_variance = 2, True
    sends_directly = saves_hf_model = False
    trains_on_samples = True

    def __init__(self, config):
        self.config, self.blank_record, self.notes, self.env_vars = config, {}, [], {}
        self.held, self.flat, self.batches = set(), set(), []

    def roles(self):
        rollout, learner = partial(ToyRollout, self), partial(ToyLearner, self)
        return with_factories(self.config, rollout=rollout, learner=learner)

    def task(self, index):
        return Task({"row": index}, None)

    def eval_tasks(self, workers):
        return [Task({"held-out row": row}, None) for row in range(3)]

    def summarise_eval(self, groups):
        rewards = [group.rewards[0] for group in groups]
        return {"eval/reward_mean": sum(rewards) / len(rewards), "eval/rows": len(rewards)}

    def summarise(self, groups):
        return {"reward/mean": 0.0}

    def nothing(self, *_):
        return {}

    identity = state = restore = check = speed = answers = nothing

    def reduce_memory(self):
        return "smaller batches"


class FakeActor:
    """Stands in for `RemoteWorker`. It runs each call at once, unless it is frozen."""

    is_actor, placement_overdue, place = True, False, NodeCores("node", 4)

    def __init__(self, spec, log, deaths, **_):
        self.name, self.host, self.error, self.closed = spec.name, spec.make(), None, False
        self.started, self.calls = Future(), []
        self.started.set_result(None)
        self._deaths, self._lock, self._frozen = deaths, threading.RLock(), False
        self._queued, self._finished, self._drain = [], [], None

    def await_placement(self):
        if self.placement_overdue:
            raise RunError(Failure("placement", f"no room for {self.name}", self.name))
        return GpuAssignment(self.name, "node", (), 0)

    def call(self, method, *args, **kwargs):
        result = Future()
        with self._lock:
            self.calls.append(method.__name__)
            self._queued.append(
                (partial(getattr(self.host, method.__name__), *args, **kwargs), result)
            )
            self.work()
        return result

    def side_channel(self, method):
        return partial(self.call, method)

    def drain(self):
        with self._lock:
            self._drain = result = Future()
            self.work()
        return result

    def work(self):
        with self._lock:
            while self._queued and not (self._frozen or self.error):
                run, result = self._queued[0]
                try:
                    value = run()
                except RunError as error:
                    self.die(error)
                else:
                    self._queued.pop(0)
                    result.set_result(value)
            if self.error:
                failed = [result for _, result in self._queued] + [self._drain]
                self._queued, self._drain = [], None
                for result in filter(None, failed):
                    result.set_exception(self.error)
            elif hasattr(self.host, "advance") and not self._frozen:
                self._finished += self.host.advance()
                if self._finished and (result := self._drain):
                    groups, self._finished, self._drain = self._finished, [], None
                    result.set_result(groups)

    def freeze(self, frozen=True):
        self._frozen = frozen
        self.work()

    def die(self, error=None):
        with self._lock:
            self.error = error or killed(self.name)
            self._deaths.put(self)
            self.work()

    def close(self):
        self.closed = True


class FakeWatchdog:
    """Stands in for the driver's watchdog, which is a process."""

    failure = None

    def __init__(self, deadlines, directory, telemetry, stack):
        self.deadlines, self.log = deadlines, directory.path / "logs/driver.0.log"
        workers = []
        self.monitor = SimpleNamespace(
            workers=workers, remove=workers.remove, driver_is_waiting=True
        )

    def close_local(self, worker):
        worker.close()


class Driver:
    """A run in `folder`, with two rollout actors and a local learner unless the settings differ."""

    def __init__(self, folder, stack, workload, settings):
        defaults = {"steps": 100, "gym": {"env": "CartPole-v1"}, "checkpoint": {"every": 0}}
        settings["rollout"] = {"workers": 2} | settings.get("rollout", {})
        config = Config(**defaults | settings)
        (directory := RunDirectory(folder)).begin(to_toml(config))
        self.folder, self.said, self.workload = folder, [], workload(config)
        progress = SimpleNamespace(
            warn=self.said.append, say=self.said.append, step=lambda *_: None
        )
        checkpoints = CheckpointManager(config, directory, progress)
        self.context = RunContext(config, self.workload, progress, checkpoints, stack)
        self.launcher = WorkerLauncher(self.context, None, stack)
        self.loop = Loop(self.context, self.launcher, None, stack)
        self.step, self.workers = self.loop.step, self.loop.workers

    def actor(self, name):
        """The newest actor of this name."""
        return next(actor for actor in self.context.watchdog.monitor.workers if actor.name == name)

    def kill(self, name, error=None):
        self.actor(name).die(error)
        self.workers.await_decisions()

    def release(self):
        """Let the workers finish the groups that were held back."""
        self.workload.held.clear()
        for actor in self.context.watchdog.monitor.workers:
            actor.work()

    def lines(self, name):
        return list(read_jsonl(self.folder / f"{name}.jsonl"))


@contextmanager
def driver(folder, workload=ToyWorkload, actor=FakeActor, **settings):
    class AnyOptions(dict):
        __missing__ = staticmethod(lambda name: None)

    with (
        patch("headrace.loop.context.DriverWatchdog", FakeWatchdog),
        patch("headrace.loop.launcher.actor_options", lambda *_: AnyOptions()),
        patch("headrace.loop.launcher.open_rendezvous", lambda *_: None),
        patch("headrace.runtime.remote.RemoteWorker", actor),
        patch("headrace.loop.buffer._COLLECT_WAIT_S", 0.01),
        ExitStack() as stack,
    ):
        yield Driver(folder, stack, workload, settings)
