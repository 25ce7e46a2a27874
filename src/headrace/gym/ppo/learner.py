"""PPO's update (Schulman et al., 2017), decoupled for stale fragments (Hilton et al., 2022).

Three policies take part. The behaviour policy sampled the fragments, and may be several versions
old. The proximal policy is the learner's at the start of the step, and the clip is centred on it.
The current policy is the one being optimised. With fresh fragments the first two are the same, and
this is plain PPO.

Every rank holds the whole batch and the same weights. The ranks split each minibatch and sum their
gradients, so each of them must make the same collective calls in the same order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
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
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec
from headrace.gym.models.distributions import GaussianHead
from headrace.gym.models.normalise import RunningMeanStd
from headrace.gym.policy import load_weights, policy_files
from headrace.gym.ppo.adam import FlatAdam
from headrace.gym.ppo.batch import Batch, make_batch
from headrace.gym.ppo.recording import fragment_arrays, write_batch
from headrace.gym.types import Fragment
from headrace.runtime.devices import pick_device
from headrace.runtime.distributed import SINGLE, ProcessGroup
from headrace.runtime.snapshot import SnapshotMemory
from headrace.runtime.weights import Weights, fingerprint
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

    def prepare(self, groups: Sequence[Group]) -> None:
        self.update_began = False
        # These change before any weight does, and a save after an early failure must not see that.
        stats = self._return_stats.state_dict(prefix="returns.")
        self._before_batch = {name: tensor.clone() for name, tensor in stats.items()}
        self._before_batch["random"] = self._generator.get_state()
        self._apply_thread_count()
        self._fragments: list[Fragment] = [group.payload for group in groups]
        self._batch, self._metrics = make_batch(
            self._fragments, self.agent, self._return_stats, self._gym, self._process_group
        )

    def train(self, lr: float) -> TrainResult:
        """Take an optimizer step on each minibatch, for `gym.epochs` or until `gym.target_kl`."""
        # The network is small, so its whole state is copied, and a replay repeats every update.
        optimizer = self._optimizer
        start = [vector.clone() for vector in optimizer.vectors() if self.recorder.is_on]
        record = partial(self._record, start, optimizer.steps, lr)
        try:
            grad_norms, all_terms, log_ratios = self._run_updates(lr)
        except RunError:  # too many gradients in a row were not finite
            record(math.nan)
            raise
        record(fmean(grad_norms))
        # This comes last, so that the update normalised the observations as the sampler did.
        self.agent.update_normalisers(concatenate([f.observations for f in self._fragments]))
        self._version += 1

        approx_kl, clipfrac = self._approx_kl(torch.cat(log_ratios))
        policy_loss, value_loss = self._process_group.sum(torch.stack(all_terms).mean(0)).tolist()
        metrics = self._metrics | {
            "policy/loss": policy_loss,
            "policy/value_loss": value_loss,
            "policy/approx_kl": approx_kl,
            "policy/clipfrac": clipfrac,
            "policy/grad_norm": fmean(grad_norms),
            "policy/updates": len(grad_norms),
            "policy/skipped_updates": self._guard.count,
        }
        if isinstance(head := self.agent.head, GaussianHead):
            metrics["policy/std"] = head.log_std.exp().mean().item()
        return TrainResult(metrics, NonFiniteGuard.incidents(grad_norms))

    def loss(
        self, batch: Batch, mean: Callable[[Tensor], Tensor] = torch.mean
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, and for the metrics its policy and value terms and each log(ratio).

            ratio = pi(a|s) / pi_proximal(a|s)
            loss  = -mean(min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A))
                    + value_coef * mean((V(s) - target)^2) - entropy_coef * mean(H(pi))

        A is `batch.advantages`, which includes the weight pi_proximal(a|s) / pi_behaviour(a|s).
        A replay passes its own `mean`, to weigh the transitions.
        """
        gym = self._gym
        pi, values = self.agent.forward(batch.inputs, batch.masks)
        log_ratio = pi.log_prob(batch.actions) - batch.proximal_logprobs
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - gym.clip, 1 + gym.clip)
        policy_loss = -mean(torch.minimum(ratio * batch.advantages, clipped * batch.advantages))
        value_loss = mean(F.mse_loss(values, batch.value_targets, reduction="none"))
        loss = policy_loss.add(value_loss, alpha=gym.value_coef)
        if gym.entropy_coef:
            loss = loss.sub(mean(pi.entropy()), alpha=gym.entropy_coef)
        return loss, torch.stack([policy_loss.detach(), value_loss.detach()]), log_ratio.detach()

    def weights(
        self, dtype: torch.dtype, channels: Sequence[SideChannel] = (), *, force: bool = False
    ) -> Weights:
        """Return the current weights. Every rank has all of them, so only rank 0 sends tensors."""
        state = self.agent.synced_tensors()
        fingerprints = {name: fingerprint(tensor, dtype) for name, tensor in state.items()}
        tensors = list(state.items()) if self._process_group.rank == 0 else []
        return Weights(self._version, tensors, dtype, fingerprints)

    def model_files(self, snapshot: SnapshotMemory | None) -> Iterator[WriteFiles]:
        if self._process_group.rank == 0:
            yield policy_files(self.agent, self._spec)

    def optimizer_files(self, snapshot: SnapshotMemory | None) -> Iterator[WriteFiles]:
        if self._process_group.rank == 0:
            yield self._optimizer_file({} if self.update_began else self._before_batch)

    def set_threads(self, count: int) -> None:
        """Record the count, which the training thread applies before its next minibatch."""
        self._threads = count

    def close(self) -> None:
        self._fragments = []

    def _run_updates(self, lr: float) -> tuple[list[float], list[Tensor], list[Tensor]]:
        """Return each update's gradient norm, and each minibatch's loss terms and log(ratio)."""
        max_kl = _KL_MARGIN * (self._gym.target_kl or 0)
        all_terms, log_ratios = [], []
        grad_norms: list[float] = []
        for minibatch, share in self._minibatches():
            if share:
                loss, terms, log_ratio = self.loss(minibatch)
                if share < 1:
                    loss, terms = loss * share, terms * share
            else:  # A rank with no rows must still join the collective calls.
                log_ratio = minibatch.proximal_logprobs
                loss, terms = None, log_ratio.new_zeros(2)
            all_terms.append(terms)
            log_ratios.append(log_ratio)
            if max_kl and grad_norms and self._approx_kl(log_ratio)[0] > max_kl:
                break
            grad_norms.append(self._optimizer_step(loss, lr))
        return grad_norms, all_terms, log_ratios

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
                partial(write_batch, arrays, self._gym, self._learner, lr),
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

    def _minibatches(self) -> Iterator[tuple[Batch, float]]:
        # The minibatches are equal in size, because a small remainder would make a noisy update.
        count = max(round(len(self._batch.actions) / self._gym.minibatch_size), 1)
        for _ in range(self._gym.epochs):
            for minibatch in self._batch.minibatches(count, self._generator, self._process_group):
                self._apply_thread_count()
                heartbeat.beat()
                yield minibatch

    def _optimizer_step(self, loss: Tensor | None, lr: float) -> float:
        """Backpropagate, clip the gradient and step. Returns the norm before clipping."""
        gradient = self._optimizer.gradient.zero_()
        if loss is not None:
            loss.backward()
        self._process_group.sum(gradient)
        norm = math.sqrt(gradient.dot(gradient))
        self.update_began = True
        if self._guard.allows(norm):
            if 0 < self._max_grad_norm < norm:
                gradient *= self._max_grad_norm / norm
            self._optimizer.step(lr)
        return norm

    def _approx_kl(self, log_ratio: Tensor) -> tuple[float, float]:
        """Return mean(ratio - 1 - log(ratio)) and the share of clipped ratios, over all ranks."""
        change = log_ratio.expm1()
        terms = [change - log_ratio, change.abs() > self._gym.clip, torch.ones_like(change)]
        kl, clipped, count = self._process_group.sum(torch.stack(terms).sum(1)).tolist()
        return kl / count, clipped / count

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


def _swap(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    for tensor, other in zip(tensors, others, strict=True):
        held = tensor.clone()
        tensor.copy_(other)
        other.copy_(held)
