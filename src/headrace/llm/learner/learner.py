"""The learner for language models, which minimises an `Algorithm`'s loss on batches of groups.

With several ranks, every rank gets every group, and all make the same collective calls in the same
order.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.checkpoint.manifest import Checkpoint
from headrace.checkpoint.recorder import UpdateRecorder
from headrace.config.learner import LearnerConfig
from headrace.config.llm import LLMConfig
from headrace.core.nonfinite import NonFiniteGuard
from headrace.core.protocols import WriteFiles
from headrace.core.types import Group, TrainResult
from headrace.llm import algorithms
from headrace.llm.algorithms.losses import LossInputs
from headrace.llm.engines.vllm.arguments import Transfer
from headrace.llm.learner import batches, saving
from headrace.llm.learner.batches import MicroBatch, Minibatch, PrefixRun, TrainSample
from headrace.llm.learner.optimizer import Optimizer, gradient_norm
from headrace.llm.learner.policy import PolicyModel, PolicyOutputs, TokenBudget
from headrace.llm.learner.recording import LossDerivatives, record_update
from headrace.llm.learner.scoring import ModelScorer, load_teacher
from headrace.llm.learner.weight_sync import WeightSender
from headrace.llm.model.loading import ModelSource
from headrace.llm.model.lora import without_adapter
from headrace.llm.teacher import Teacher
from headrace.llm.types import Turn
from headrace.posix import keep_freed_memory
from headrace.runtime.cpus import compute_cores
from headrace.runtime.devices import pick_device
from headrace.runtime.distributed import SINGLE, ProcessGroup
from headrace.runtime.hooks import ThreadCountHook
from headrace.runtime.snapshot import SnapshotMemory
from headrace.runtime.weights import Weights
from headrace.runtime.worker import SideChannel

# On tokens of the current version, the logprob gap from rounding alone stays well under these.
_GAP_ALARM = {torch.float32: 0.01, torch.bfloat16: 0.2, torch.float16: 0.2}
_TOKENS_PER_CORE = 128  # with as many, a CPU's matrix products reach their full speed

Sums = dict[str, float]
"""Statistics summed over the tokens of a pass, on all ranks. A missing key reads as 0."""


@dataclass
class _Batch:
    """This rank's share of a step's groups, and what has been computed for them."""

    groups: Sequence[Group] = ()
    minibatches: list[Minibatch] = field(default_factory=list)
    measured_only: list[Minibatch] = field(default_factory=list)
    """At most one more minibatch, which gets a forward pass for the metrics but no gradient."""
    skipped: list[Turn] = field(default_factory=list)
    """The turns, of all ranks, that are not computed at all. The engine gave their entropy."""
    array_names: set[str] = field(default_factory=set)
    sources: dict[int, str] = field(default_factory=dict)
    """In a mix, the source of each turn, by the turn's `id()`."""
    old_logprobs: dict[TrainSample, Tensor] = field(default_factory=dict)
    """Each sample's logprobs at the start of the step."""
    references: dict[int, dict[TrainSample, Tensor]] = field(default_factory=dict)
    """By minibatch, each sample's logprobs under `llm.model`."""


class LLMLearner:
    """One rank of the `Learner` for a language model."""

    max_threads: int | None = None

    def __init__(
        self,
        llm: LLMConfig,
        learner: LearnerConfig,
        ranks: ProcessGroup = SINGLE,
        start: Checkpoint | None = None,
        *,
        seed: int = 0,
        transfer: Transfer = "portable",
        shares_gpu: bool = False,
        teacher: Teacher | None = None,
        engines_have_model: bool = False,
    ) -> None:
        """With `engines_have_model`, unchanged weights of `llm.model` are verified but not sent."""
        self._llm, self._ranks, self._shares_gpu = llm, ranks, shares_gpu
        self._max_grad_norm = learner.max_grad_norm
        self._algorithm = algorithm = algorithms.load_algorithm(llm)
        self._nonfinite = NonFiniteGuard("lower learner.lr, or set llm.dtype=float32")
        self._version = 0
        self.update_began = False
        self.recorder = UpdateRecorder(ranks)
        self._derivatives = LossDerivatives((), ranks)
        self._device = device = pick_device(learner.gpus_per_worker, "learner")
        uncut = algorithm.needs_reference and llm.old_logprobs != "sampler"
        with start.opened() if start else nullcontext() as saved:
            self._policy = PolicyModel(llm, device, ranks, saved, seed=seed, uncut=uncut)
            self.model = self._policy.model
            offload = bool(llm.offload_optimizer)
            self._optimizer = Optimizer(self.model, learner.weight_decay, offload=offload)
            if start and saved and start.resumes:
                self._nonfinite.count = saving.load_optimizer(self._optimizer, saved, ranks)
                self._version = start.step
        self._reference = self._policy  # under LoRA, the policy with its adapter switched off
        if algorithm.needs_reference and not llm.lora_rank:
            self._reference = PolicyModel(llm, device, ranks, frozen=True, uncut=uncut)
        self.notes = self._policy.notes
        self._budget = TokenBudget(llm, self._policy, ranks)
        # Demonstrations share few tokens, so beyond this size packing them only takes memory.
        is_small = llm.algorithm == "sft" and self._policy.accumulates_in_place
        self._enough_tokens = _TOKENS_PER_CORE * max(compute_cores(), 2) if is_small else None
        self._scorer = ModelScorer(self._policy, self._budget, ranks)
        self._threads = [ThreadCountHook(self.model)]
        if teacher:
            self._scorer = load_teacher(llm, teacher, device, ranks)
            self._threads.append(ThreadCountHook(self._scorer.policy.model))
        self._sender = WeightSender(self.model, llm, ranks, transfer)
        self._gap_alarm = _GAP_ALARM[self._policy.dtype]
        self._weights_changed = bool(start or llm.lora_rank or not engines_have_model)
        self._batch = _Batch()
        if device.type == "cpu":
            keep_freed_memory(True)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        return self._scorer.score(groups)

    def prepare(self, groups: Sequence[Group]) -> None:
        self.update_began = False
        llm, algorithm, batch = self._llm, self._algorithm, _Batch(groups)
        for indices in np.array_split(np.arange(len(groups)), llm.minibatches):
            part = [groups[index].payload for index in indices]
            if any(samples := batches.train_samples(part, algorithm, llm.max_new_tokens)):
                batch.minibatches.append(batches.rank_share(samples, self._ranks))
        # The entropy must also cover groups that have collapsed, and so are not trained on. The
        # learner computes it where the engine did not.
        measured = []
        for group in groups:
            untrained = [t for t in group.payload if not batches.is_trained(t, algorithm)]
            turns = [turn for trajectory in untrained for turn in trajectory.turns]
            measured.append([TrainSample(t) for t in turns if t.completion.entropy is None])
            batch.skipped += [turn for turn in turns if turn.completion.entropy is not None]
            batch.array_names.update(*(turn.arrays for t in group.payload for turn in t.turns))
            if group.source:
                batch.sources |= {id(x): group.source for t in group.payload for x in t.turns}
        if not (batch.minibatches or any(measured)):  # the logprob gap needs at least one turn
            measured = [[TrainSample(batch.skipped.pop(0))]]
        if any(measured):
            batch.measured_only.append(batches.rank_share(measured, self._ranks))
        self._batch = batch

    def train(self, lr: float) -> TrainResult:
        batch, retrying = self._batch, self._budget.retrying
        # The first minibatch is measured by its training pass, before any weight has changed.
        unmeasured = [*batch.minibatches[1:], *batch.measured_only]
        measured = [retrying(functools.partial(self._measure, part)) for part in unmeasured]
        updates, norms = [], []
        for index in [*range(len(batch.minibatches))] * self._llm.updates_per_batch:
            updates.append(retrying(functools.partial(self.accumulate_gradient, index)))
            self.update_began = True
            norms.append(self._apply_gradient(lr))
        self._version += 1
        before = _total([*updates[:1], *measured])
        entropy = before["entropy"] + sum(turn.completion.entropy or 0 for turn in batch.skipped)
        tokens = before["tokens"] + sum(len(turn.completion.tokens) for turn in batch.skipped)
        metrics = {
            "policy/loss": fmean([sums["loss"] for sums in updates] or [0]),
            "policy/grad_norm": fmean(norms or [0]),
            "policy/entropy": entropy / tokens,
            "policy/logprob_gap": before["gap"] / before["tokens"],
            "policy/skipped_updates": self._nonfinite.count,
            "policy/computed_tokens": _total(updates)["computed"],
        }
        first_epoch = _total(updates[: len(batch.minibatches)])
        for name, average in self._algorithm.metrics.items():
            parts = updates if average == "updates" else [first_epoch]
            metrics[name] = fmean([sums[name] / (sums["tokens"] or 1) for sums in parts] or [0])
        for source in dict.fromkeys(batch.sources.values()):
            if count := first_epoch[f"{source}/tokens"]:
                metrics[f"sources/{source}/policy/loss"] = first_epoch[f"{source}/losses"] / count
        incidents = self._incidents(before, norms)
        if self._llm.algorithm == "sft":  # no sampler gave these tokens a logprob
            del metrics["policy/logprob_gap"]
            incidents.pop("logprob_gap", None)
        return TrainResult(metrics, incidents)

    def accumulate_gradient(self, minibatch: int = 0) -> Sums:
        """Run the forward and backward passes of one minibatch of the prepared batch."""
        llm, runs = self._llm, self._runs(self._batch.minibatches[minibatch])
        needs_reference = self._algorithm.needs_reference
        references = self._reference_logprobs(minibatch, runs) if needs_reference else {}
        sums: defaultdict[str, Any] = defaultdict(float)
        recomputed: dict[TrainSample, Tensor] = {}
        self._derivatives = LossDerivatives(self._batch.groups, self._ranks)
        for batch, outputs in self._policy.forward(runs, self._budget.tokens):
            current = batch.by_sample(outputs.logprobs)
            recomputed |= current
            old = _stored_or_current(self._batch.old_logprobs, current)
            inputs = LossInputs(
                logprobs=outputs.logprobs,
                sampler_logprobs=batch.sampler_logprobs,
                advantages=batch.advantages,
                sequences=batch.sequences,
                clip_low=llm.clip,
                clip_high=llm.clip_high or llm.clip,
                recomputed_logprobs=None if llm.old_logprobs == "sampler" else old,
                max_importance_weight=llm.max_importance_weight,
                uncut_logprobs=outputs.uncut_logprobs,
                reference_logprobs=_stored_or_current(references, current) if references else None,
                arrays=batch.arrays,
            )
            losses, metrics = self._algorithm.loss(inputs)
            loss = (losses * batch.loss_weights).sum()
            if loss.requires_grad:
                self._derivatives.backward(loss, batch, outputs)
            _add_statistics(sums, batch, outputs, metrics | {"loss": loss})
            for sample, own in batch.by_sample(losses).items() if self._batch.sources else ():
                if source := self._batch.sources.get(id(sample.turn)):
                    sums[f"{source}/losses"] += own.sum()
                    sums[f"{source}/tokens"] += len(own)
        self._batch.old_logprobs = recomputed | self._batch.old_logprobs
        for run in runs:
            if any(batch.follows_prefix for batch in run.batches):  # or the prefix is a filler
                sums["computed"] += len(run.prefix)
        return self._gathered(sums)

    def weights(
        self, dtype: torch.dtype, channels: Sequence[SideChannel] = (), *, force: bool = False
    ) -> Weights:
        changed, self._weights_changed = self._weights_changed or force, False
        self._gap_alarm = max(_GAP_ALARM[dtype], _GAP_ALARM[self._policy.dtype])
        if self._shares_gpu:
            torch.cuda.empty_cache()
        return self._sender.weights(self._version, dtype, channels, changed=changed)

    def model_files(self, snapshot: SnapshotMemory | None) -> Iterator[WriteFiles]:
        source = ModelSource(self._llm.model, self._llm.revision)
        return saving.model_files(self.model, source, self._ranks, snapshot)

    def optimizer_files(self, snapshot: SnapshotMemory | None) -> Iterator[WriteFiles]:
        skipped = self._nonfinite.count
        return saving.optimizer_files(self._optimizer, skipped, self._ranks, snapshot)

    def set_threads(self, count: int) -> None:
        for hook in self._threads:
            hook.count = count

    def close(self) -> None:
        self._batch = _Batch()
        if self._device.type == "cpu":
            keep_freed_memory(False)

    def _runs(self, minibatch: Minibatch) -> list[PrefixRun]:
        """Pack a minibatch. Every pass gets the same packing, so that bfloat16 rounds alike."""
        budget = self._policy.packing(self._budget.tokens)
        names, device = self._batch.array_names, self._device
        collate = functools.partial(
            batches.collate, version=self._version, array_names=names, device=device
        )
        runs = batches.micro_batches(minibatch, budget, collate)
        if budget and self._enough_tokens and self._enough_tokens < budget:
            runs = batches.smaller_if_cheap(minibatch, runs, self._enough_tokens, collate)
        return batches.pad_runs(runs, self._ranks, collate)

    @torch.no_grad()
    def _measure(self, minibatch: Minibatch) -> Sums:
        """Run a forward pass, for the old logprobs and the metrics."""
        sums: defaultdict[str, Any] = defaultdict(float)
        for batch, outputs in self._policy.forward(self._runs(minibatch), self._budget.tokens):
            self._batch.old_logprobs |= batch.by_sample(outputs.logprobs)
            _add_statistics(sums, batch, outputs, {})
        return self._gathered(sums)

    def _reference_logprobs(self, index: int, runs: list[PrefixRun]) -> dict[TrainSample, Tensor]:
        if index not in self._batch.references:
            logprobs: dict[TrainSample, Tensor] = {}
            with torch.no_grad(), without_adapter(self.model):
                for batch, outputs in self._reference.forward(runs, self._budget.tokens):
                    logprobs |= batch.by_sample(outputs.uncut_logprobs)
            self._batch.references[index] = logprobs
        return self._batch.references[index]

    def _gathered(self, sums: dict[str, Any]) -> Sums:
        return _total(self._ranks.gather({name: float(value) for name, value in sums.items()}))

    def _apply_gradient(self, lr: float) -> float:
        """Clip the gradient and step the optimizer. Returns the norm before clipping."""
        gradients = self._optimizer.gradients()
        norm = gradient_norm(gradients, self._ranks)
        if self.recorder.wants(norm):
            llm = self._llm.model_copy(update={"micro_batch_tokens": self._budget.tokens})
            record_update(self.recorder, self._policy, llm, self._derivatives.turns(), self._ranks)
        if self._nonfinite.allows(norm):
            if 0 < self._max_grad_norm < norm:
                torch._foreach_mul_(gradients, self._max_grad_norm / norm)
            self._optimizer.step(lr)
            self._weights_changed = True
        self._optimizer.zero_grad()
        return norm

    def _incidents(self, before: Sums, norms: list[float]) -> dict[str, str]:
        incidents = self._budget.pop_incidents() | NonFiniteGuard.incidents(norms)
        if not norms:
            incidents["no_gradient"] = (
                "the gradient is 0 and the weights did not change: in every group, all completions "
                "scored the same or were left out. llm.sample_full_batch=true replaces such groups"
            )
        if before["fresh_gap"] > self._gap_alarm * before["fresh_tokens"]:
            gap = before["fresh_gap"] / before["fresh_tokens"]
            incidents["logprob_gap"] = (
                f"on the same weights, the sampler's and the learner's logprobs differ by "
                f"{gap:.3g} per token, which biases training; try llm.dtype=float32"
            )
        return incidents


def _stored_or_current(
    stored: dict[TrainSample, Tensor], current: dict[TrainSample, Tensor]
) -> Tensor:
    """Join the stored logprobs of a micro-batch's samples. One that has none gets its current."""
    return torch.cat([stored.get(sample, logprobs) for sample, logprobs in current.items()])


def _add_statistics(
    sums: dict[str, Any], batch: MicroBatch, outputs: PolicyOutputs, metrics: dict[str, Tensor]
) -> None:
    """Add a micro-batch to `sums`. They stay on the device, so that the CPU never waits for it."""
    if not batch.samples[0].loss_weight:  # a filler
        return
    gap, fresh = (outputs.logprobs.detach() - batch.sampler_logprobs).abs(), batch.staleness == 0
    gaps = {"gap": gap, "fresh_gap": gap.where(fresh, 0), "fresh_tokens": fresh}
    for name, values in (metrics | gaps | {"entropy": outputs.entropy}).items():
        sums[name] += values.detach().sum()
    sums["tokens"] += len(gap)
    sums["computed"] += len(batch.tree)


def _total(parts: Sequence[Sums]) -> Sums:
    total: defaultdict[str, float] = defaultdict(float)
    for name, value in chain.from_iterable(sums.items() for sums in parts):
        total[name] += value
    return total
