"""PPO's update (Schulman et al., 2017), decoupled for stale fragments (Hilton et al., 2022).

Three policies take part. The behaviour policy sampled the fragments, and may be several versions
old. The proximal policy is the learner's at the start of the step, and the clip is centred on it.
The current policy is the one being optimised. With fresh fragments the first two are the same, and
this is plain PPO.

Every rank holds the whole batch and the same weights. The ranks split each minibatch and sum their
gradients, so each of them must make the same collective calls in the same order.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from headrace.checkpoint.manifest import Checkpoint
from headrace.checkpoint.recorder import UpdateRecorder
from headrace.config.gym import GymConfig
from headrace.config.learner import LearnerConfig
from headrace.core.nonfinite import NonFiniteGuard
from headrace.core.protocols import WriteFiles
from headrace.core.types import Group, TrainResult
from headrace.diagnose.failure import RunError
from headrace.gym.envs.codec import concatenate
from headrace.gym.envs.spaces import Array
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec, checksums
from headrace.gym.models.normalise import RunningMeanStd
from headrace.gym.models.numpy_mlp import one_blas_thread, suits_numpy
from headrace.gym.ppo.adam import FlatAdam
from headrace.gym.ppo.batch import make_batch
from headrace.gym.ppo.loss import AutogradLoss
from headrace.gym.ppo.numpy_loss import NumpyLoss
from headrace.gym.ppo.past_versions import PastVersions
from headrace.gym.ppo.recording import fragment_arrays, write_batch
from headrace.gym.saved import load_weights, policy_files
from headrace.gym.types import Fragment
from headrace.runtime.devices import pick_device
from headrace.runtime.distributed import SINGLE, ProcessGroup
from headrace.runtime.snapshot import SnapshotMemory
from headrace.runtime.weights import Weights
from headrace.runtime.worker import SideChannel
from headrace.watchdog import heartbeat

_KL_MARGIN = 1.5  # Spinning Up and Stable-Baselines3 also stop at this multiple of `target_kl`


class PPOLearner:
    """One rank of the PPO learner. It implements the `Learner` protocol."""

    def __init__(
        self,
        spec: ModelSpec,
        gym: GymConfig,
        learner: LearnerConfig,
        seed: int,
        process_group: ProcessGroup = SINGLE,
        start: Checkpoint | None = None,
        *,
        is_game: bool = False,
        caps_traces: bool = True,
    ) -> None:
        self.agent = ActorCritic(spec, pick_device(learner.gpus_per_worker, "learner"), seed)
        self.notes: list[str] = []
        self.max_threads = self.agent.max_threads
        self.update_began = False
        self._spec, self._gym, self._process_group = spec, gym, process_group
        self.recorder = UpdateRecorder(process_group)
        self._learner, self._max_grad_norm = learner, learner.max_grad_norm
        self._threads = torch.get_num_threads()
        self._optimizer = FlatAdam(self.agent, self.agent.flat, learner.weight_decay)
        self._loss: AutogradLoss | NumpyLoss = (
            NumpyLoss(self.agent, gym)
            if suits_numpy(self.agent)
            else AutogradLoss(self.agent, self._optimizer.gradient, gym)
        )
        self._caps_traces = caps_traces
        has_pool = is_game and gym.past_versions
        self._past = PastVersions(gym.past_versions, seed) if has_pool else None
        self._return_stats = RunningMeanStd().to(self.agent.device)
        self._generator = torch.Generator().manual_seed(seed)
        self._guard = NonFiniteGuard("lower learner.lr, or set gym.normalize_rewards=true")
        self._version = 0
        self._before_batch: dict[str, Tensor] = {}
        if start:
            with start.opened() as folder:
                load_weights(self.agent, folder)
                if start.resumes:
                    self._load_optimizer(folder)
                    self._version = start.step
                    if self._past:
                        self._past.load(folder)
        self._keep_version()

    def prepare(self, groups: Sequence[Group]) -> None:
        self.update_began = False
        # These change before any weight does, and a save after an early failure must not see that.
        stats = self._return_stats.state_dict(prefix="returns.")
        self._before_batch = {name: tensor.clone() for name, tensor in stats.items()}
        self._before_batch["random"] = self._generator.get_state()
        self._apply_thread_count()
        self._fragments: list[Fragment] = [group.payload for group in groups]
        with _numpy_settings():
            self._batch, self._metrics = make_batch(
                *(self._fragments, self.agent, self._return_stats, self._gym, self._process_group),
                caps_traces=self._caps_traces,
                numpy_evaluate=self._loss.evaluate if isinstance(self._loss, NumpyLoss) else None,
            )

    def train(self, lr: float) -> TrainResult:
        """Take an optimizer step on each minibatch, for `gym.epochs` or until `gym.target_kl`."""
        # The network is small, so its whole state is copied, and a replay repeats every update.
        optimizer = self._optimizer
        start = [vector.clone() for vector in optimizer.vectors() if self.recorder.is_on]
        record = partial(self._record, start, optimizer.steps, lr)
        try:
            with _numpy_settings():
                grad_norms, all_terms, log_ratios = self._run_updates(lr)
                approx_kl, clipfrac = self._approx_kl(np.concatenate(log_ratios))
        except RunError:  # too many gradients in a row were not finite
            record(math.nan)
            raise
        record(fmean(grad_norms))
        # This comes last, so that the update normalised the observations as the sampler did.
        self.agent.update_normalisers(concatenate([f.observations for f in self._fragments]))
        self._version += 1
        self._keep_version()

        policy_loss, value_loss = self._summed(np.mean(all_terms, 0).tolist())
        metrics = self._metrics | {
            "policy/loss": policy_loss,
            "policy/value_loss": value_loss,
            "policy/approx_kl": approx_kl,
            "policy/clipfrac": clipfrac,
            "policy/grad_norm": fmean(grad_norms),
            "policy/updates": len(grad_norms),
            "policy/skipped_updates": self._guard.count,
        }
        if self.agent.codec.actions.continuous:
            metrics["policy/std"] = self.agent.head.log_std.exp().mean().item()
        return TrainResult(metrics, NonFiniteGuard.incidents(grad_norms))

    def weights(
        self, dtype: torch.dtype, channels: Sequence[SideChannel] = (), *, force: bool = False
    ) -> Weights:
        """Return the current weights. Every rank has all of them, so only rank 0 sends tensors."""
        state = self.agent.synced_tensors()
        state |= self._past.opponent(self._version) if self._past else {}
        tensors = list(state.items()) if self._process_group.rank == 0 else []
        return Weights(self._version, tensors, dtype, checksums(state))

    def model_files(self, snapshot: SnapshotMemory | None) -> Iterator[WriteFiles]:
        if self._process_group.rank == 0:
            yield policy_files(self.agent, self._spec)

    def optimizer_files(self, snapshot: SnapshotMemory | None) -> Iterator[WriteFiles]:
        if self._process_group.rank == 0:
            yield self._optimizer_file({} if self.update_began else self._before_batch)
            if self._past:
                yield self._past.files()

    def set_threads(self, count: int) -> None:
        """Record the count, which the training thread applies before its next minibatch."""
        self._threads = count

    def close(self) -> None:
        self._fragments = []

    def _run_updates(self, lr: float) -> tuple[list[float], list[Array], list[Array]]:
        """Return each update's gradient norm, and each minibatch's loss terms and log(ratio)."""
        max_kl = _KL_MARGIN * (self._gym.target_kl or 0)
        all_terms, log_ratios = [], []
        grad_norms: list[float] = []
        for which, share in self._minibatches():
            if share:
                terms, log_ratio = self._loss.backward(self._batch, which, share)
            else:  # A rank with no rows must still join the collective calls.
                terms, log_ratio = np.zeros(2), np.zeros(0)
                self._optimizer.gradient.zero_()
            all_terms.append(terms)
            log_ratios.append(log_ratio)
            if max_kl and grad_norms and self._approx_kl(log_ratio)[0] > max_kl:
                break
            grad_norms.append(self._optimizer_step(which, lr))
        return grad_norms, all_terms, log_ratios

    def _keep_version(self) -> None:
        if self._past:
            self._past.add(self._version, self.agent.synced_tensors())

    def _record(self, start: list[Tensor], steps: int, lr: float, norm: float) -> None:
        """If the step is to be kept, record its batch and the state in which it began."""
        if not self.recorder.wants(norm):
            return
        arrays = fragment_arrays(self._fragments)
        parts: list[WriteFiles] = []
        if self._process_group.rank == 0:
            _swap(self._optimizer.vectors(), start)
            parts = [
                policy_files(self.agent, self._spec),
                self._optimizer_file(self._before_batch | {"step": torch.tensor(steps)}),
                partial(write_batch, arrays, self._gym, self._learner, lr, self._caps_traces),
            ]
            _swap(self._optimizer.vectors(), start)
        size = sum(v.nbytes for v in start) + sum(array.nbytes for array in arrays.values())
        self.recorder.record(size, parts)

    def _optimizer_file(self, replacements: dict[str, Tensor]) -> WriteFiles:
        # safetensors refuses views of one buffer, so these are copies.
        state = {name: view.clone() for name, view in self._running_stats().items()}
        state["step"] = torch.tensor(self._optimizer.steps)
        state["random"] = self._generator.get_state()
        state["skipped"] = torch.tensor(self._guard.count)
        return lambda folder: save_file(state | replacements, folder / "optimizer.safetensors")

    def _minibatches(self) -> Iterator[tuple[Tensor, float]]:
        # The minibatches are equal in size, because a small remainder would make a noisy update.
        count = max(round(len(self._batch.actions) / self._gym.minibatch_size), 1)
        for _ in range(self._gym.epochs):
            for minibatch in self._batch.minibatches(count, self._generator, self._process_group):
                self._apply_thread_count()
                heartbeat.beat()
                yield minibatch

    def _optimizer_step(self, which: Tensor, lr: float) -> float:
        """Clip the gradient of a minibatch, and step. Returns the norm before clipping."""
        self._process_group.sum(self._optimizer.gradient)
        norm, limit = self._optimizer.gradient_norm(), self._max_grad_norm
        self.update_began = True
        if self._guard.allows(norm):
            self._optimizer.step(lr, limit / norm if 0 < limit < norm else 1)
        return norm

    def _approx_kl(self, log_ratio: Array) -> tuple[float, float]:
        """Return mean(ratio - 1 - log(ratio)) and the share of clipped ratios, over all ranks."""
        change = np.expm1(log_ratio)
        own = (
            (change - log_ratio).sum(),
            np.count_nonzero(abs(change) > self._gym.clip),
            len(change),
        )
        kl, clipped, count = self._summed(list(map(float, own)))
        return kl / count, clipped / count

    def _summed(self, numbers: list[float]) -> list[float]:
        if self._process_group.world_size == 1:
            return numbers
        return self._process_group.sum(torch.tensor(numbers, device=self.agent.device)).tolist()

    def _running_stats(self) -> dict[str, Tensor]:
        return self._optimizer.moments() | self._return_stats.state_dict(prefix="returns.")

    def _load_optimizer(self, folder: Path) -> None:
        state = load_file(folder / "optimizer.safetensors")
        self._optimizer.steps, self._guard.count = int(state["step"]), int(state["skipped"])
        for name, view in self._running_stats().items():
            view.copy_(state[name])
        self._generator.set_state(state["random"])

    def _apply_thread_count(self) -> None:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)


@contextmanager
def _numpy_settings() -> Iterator[None]:
    """NumPy need not warn of numbers that are not finite, since the guard reports them."""
    with one_blas_thread(), np.errstate(all="ignore"):
        yield


def _swap(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    for tensor, other in zip(tensors, others, strict=True):
        held = tensor.clone()
        tensor.copy_(other)
        other.copy_(held)
