"""The `Workload` for language models: its workers, its prompts and its metrics."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.analysis.answers import Answer
from headrace.checkpoint.manifest import Checkpoint
from headrace.checks.check import Check, Checklist
from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.core.protocols import RolloutWorker
from headrace.core.types import Group, Metrics, ResourceEstimate, Shortfall, Task
from headrace.diagnose.redact import redact
from headrace.errors import InputError
from headrace.llm import metrics, resume
from headrace.llm.agents.types import AGENT
from headrace.llm.algorithms.losses import load_loss
from headrace.llm.data.agent_rows import AgentRows
from headrace.llm.data.chat import Chat
from headrace.llm.data.prompts import Prompts
from headrace.llm.early_stop import EarlyStop
from headrace.llm.engines.vllm.arguments import arguments, share_the_drivers_gpu, transfer_of
from headrace.llm.held_out import HeldOut
from headrace.llm.learner.learner import LLMLearner
from headrace.llm.model import lora
from headrace.llm.model.job_memory import JobShape, as_overrides, cache_bytes, estimate, fit
from headrace.llm.model.learner_memory import ModelShapes
from headrace.llm.model.loading import ModelInfo, ModelSource, hub_credentials, quantisation
from headrace.llm.model.parts import is_multimodal
from headrace.llm.preflight import InputsFor, ValidatedInputs
from headrace.llm.rollout.worker import LLMRolloutWorker
from headrace.llm.tasks import Stream, TaskBuilder
from headrace.runtime.roles import RoleSpec, with_factories
from headrace.telemetry.trackers import Example


def checked_workload(
    config: Config,
    llm: LLMConfig,
    inputs_for: InputsFor,
    checklist: Checklist,
    start: Checkpoint | None = None,
) -> "LLMWorkload | None":
    """Check the model and the prompts. Returns None if these or the inputs failed a check."""
    inputs = model = None
    with checklist.attempt("data"):
        inputs = inputs_for(resume.has_legacy_data(start))
        checklist.add(inputs.overlaps if inputs else [])
    with checklist.attempt("model"):
        info = (
            ModelSource(llm.model, resume.stored_commit(start, llm) or llm.revision).pinned().info()
        )
        load_loss(llm.loss)
        if llm.engine == "vllm":
            _require_updatable(llm, info)
        if llm.lora_rank:
            lora.targets(info.shapes, llm)
        model = info
        at = "" if model.source.is_folder else f" at {(model.source.revision or '')[:12]}"
        summary = f"{model.config.model_type}, {model.shapes.num_parameters() / 1e6:,.1f}M"
        token = "; your hub token goes to the workers" if hub_credentials() else ""
        checklist.add([Check("model", "ok", f"{llm.model}{at}: {summary} parameters{token}")])
    with checklist.attempt("data"):
        return LLMWorkload(config, llm, inputs, model, start) if inputs and model else None
    return None


class LLMWorkload:
    """A language-model job. A task is one prompt, and a group is the episodes sampled from it."""

    saves_hf_model = True

    def __init__(
        self,
        config: Config,
        llm: LLMConfig,
        inputs: ValidatedInputs,
        model: ModelInfo,
        start: Checkpoint | None = None,
    ) -> None:
        self.groups_per_step = llm.groups_per_step
        self.replace_zero_variance = llm.sample_full_batch
        self.blank_record: dict[str, Any] = {"completions": [], "finish_reasons": [], "lengths": []}
        self.env_vars = hub_credentials()
        self._config, self._model, self.scoring = config, model, inputs.scoring
        # Workers get the user's code only in serialised form, as part of the `ScoringSpec`.
        resolved = {
            "revision": model.source.revision,
            "old_logprobs": resume.old_logprobs(start, llm),
        }
        code: dict[str, Any] = {"reward": "", "env": None, "env_config": {}, "tools": []}
        self._llm = llm.model_copy(update=code | {"agent": llm.agent and AGENT} | resolved)
        self._legacy_calls = legacy = resume.has_legacy_calls(start)
        self._state = {
            "old_logprobs": self._llm.old_logprobs,
            "legacy_data": inputs.train.legacy,
            "legacy_calls": self._legacy_calls,
            "model": redact(llm.model),
            "revision": llm.revision,
            "commit": model.source.revision,
        }
        self.chat = chat = Chat(model.tokenizer, llm, inputs.scoring.tools, legacy_calls=legacy)
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._context = context = context if context and context > 0 else None
        if llm.has_turns:
            context = min(context or llm.max_episode_tokens, llm.max_episode_tokens)
        datasets = dict.fromkeys([inputs.train, *inputs.held_out.values()])
        measured = {
            rows: Prompts(rows, chat, context, llm) if llm.needs_prompt else AgentRows(rows)
            for rows in datasets
        }
        self._train, prompt_sets = measured[inputs.train], measured.values()
        self._max_tokens = max(prompts.longest for prompts in prompt_sets) + llm.max_new_tokens
        if context and llm.has_turns:
            self._max_tokens = context
        self._builder = TaskBuilder(llm, chat, config.seed, self._max_tokens)
        held_out = {name: measured[dataset] for name, dataset in inputs.held_out.items()}
        self._held_out = HeldOut(config, llm, held_out, self._builder, self.scoring.reward_names)
        self._transfer = transfer_of(config, llm)
        self.sends_directly = self._transfer != "portable"
        self._shapes = ModelShapes(model.shapes)
        self.vllm_arguments = {}
        if llm.engine == "vllm":
            adapted = sorted({lora.leaf(name) for name in lora.targets(model.shapes, llm)})
            cache = cache_bytes(self._job())
            self.vllm_arguments = arguments(config, self._llm, self._max_tokens, cache, adapted)
        self.notes = [note for prompts in prompt_sets for note in prompts.notes]
        self.notes += [*self._held_out.notes, *_model_notes(config, self._llm, model)]
        self.notes += [f"{check.found}; {check.fix}" for check in inputs.overlaps]
        if self._llm.old_logprobs == "sampler" and not llm.old_logprobs:
            self.notes.append("this run keeps the loss that it had: llm.old_logprobs=sampler")
        if held_out and llm.data and not config.eval.every:
            self.notes.append("eval.data is set, but nothing is evaluated until eval.every is too")
        if chat.added_text and not llm.has_agent:  # for an agent, its first request shows it
            self.notes.append(f"this system text tells the model of its tools:\n{chat.added_text}")
        if llm.has_turns and (note := chat.history_note()):
            self.notes.append(note)
        identity = {
            "llm.model": resume.model_identity(start, llm, model),
            "llm.data": inputs.train.identity,
            "the number of rows that fit": str(len(self._train.rows)),
            "seed": str(config.seed),
            "llm.prompt_key": llm.prompt_key,
            "llm.lora_rank": str(llm.lora_rank),
            "llm.lora_targets": str(lora.named_targets(model.shapes, llm) if llm.lora_rank else []),
            "llm.lora_alpha": f"{lora.alpha(llm):g}",
        }
        self._identity = resume.without_secrets(identity, start)
        self._epoch, self._order = -1, np.empty(0, np.int64)
        self.restore({})

    def roles(self) -> list[RoleSpec]:
        rollout, learner = self.rollout_factory(), self.learner_factory()
        return with_factories(self._config, rollout=rollout, learner=learner)

    def sizes(self) -> ResourceEstimate:
        return estimate(self._job())

    def fit_memory(self, shortfall: Shortfall) -> ResourceEstimate:
        job, sizes = fit(self._job(), shortfall)
        self._llm = job.llm
        return sizes

    def reduce_memory(self) -> str | None:
        if self._config.learner.workers < 2:  # a single learner has already retried with less
            return None
        llm = self._llm
        changes: dict[str, Any] = {"micro_batch_tokens": max(llm.micro_batch_tokens // 2, 1)}
        if llm.gradient_checkpointing is None:  # restarts are slow, so make both changes at once
            changes["gradient_checkpointing"] = True
        self._llm = llm.model_copy(update=changes)
        return as_overrides({f"llm.{name}": value for name, value in changes.items()})

    def rollout_factory(self) -> Callable[[], RolloutWorker]:
        return functools.partial(
            LLMRolloutWorker,
            self._llm,
            self._config.rollout,
            self.scoring,
            stop_tokens=self._model.stop_tokens | self.chat.stop_tokens,
            legacy_calls=self._legacy_calls,
            warn_s=self._config.deadlines.warn_s,
            vllm_arguments=self.vllm_arguments,
            shares_device=share_the_drivers_gpu(self._config),
        )

    def learner_factory(self) -> Callable[..., LLMLearner]:
        return functools.partial(
            LLMLearner,
            self._llm,
            self._config.learner,
            seed=self._config.seed,
            transfer=self._transfer,
            shares_gpu=self._config.rollout.colocate,
        )

    def identity(self) -> dict[str, str]:
        return self._identity

    def state(self) -> dict[str, Any]:
        return self._state  # a task's row and random numbers follow from its index

    def restore(self, state: dict[str, Any]) -> None:
        self._early_stop = EarlyStop(self._llm)

    def saved_rollout(self, checkpoint: Path | None) -> RolloutWorker:
        return self.rollout_factory()()  # `llm.model` already points at any checkpoint

    def task(self, index: int) -> Task:
        epoch, place = divmod(index, len(self._train.rows))
        if epoch != self._epoch:
            rng = np.random.default_rng([self._config.seed, Stream.SHUFFLE, epoch])
            self._epoch, self._order = epoch, rng.permutation(self._train.rows)
        row, sampling = int(self._order[place]), (self._llm.group_size, self._llm.temperature)
        payload = self._builder.payload(self._train, row, *sampling, (Stream.TRAIN, index))
        return Task({"row": row, "epoch": epoch}, payload)

    def eval_tasks(self, workers: int) -> list[Task]:
        return self._held_out.tasks()

    def generation_tasks(self, prompts: Iterable[Any]) -> list[Task]:
        context = self.vllm_arguments.get("max_model_len", self._context)
        return self._builder.unscored(prompts, self._config.eval.temperature or 0.0, context)

    def check(self, group: Group) -> None:
        self._early_stop.check(group)

    def summarise(self, groups: Sequence[Group]) -> Metrics:
        epoch = max(group.id for group in groups) // len(self._train.rows)
        rewards = metrics.reward_metrics(groups, "reward/", "rewards/")
        return rewards | metrics.length_metrics(groups, "completion/") | {"epoch": epoch}

    def speed(self, groups: Sequence[Group], seconds: float) -> Metrics:
        return {"speed/tokens_per_s": sum(t.length for g in groups for t in g.payload) / seconds}

    def summarise_eval(self, groups: Sequence[Group]) -> Metrics:
        return self._held_out.metrics(groups)

    def answers(self, groups: Sequence[Group]) -> list[Answer]:
        return self._held_out.answers(groups)

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        return [
            Example(group.record["prompt"], text, reward)
            for group in groups
            for text, reward in zip(group.record["completions"][:2], group.rewards, strict=False)
        ]

    def _job(self) -> JobShape:
        prompt = self._max_tokens - self._llm.max_new_tokens
        return JobShape(self._config, self._llm, self._shapes, prompt)


def _require_updatable(llm: LLMConfig, model: ModelInfo) -> None:
    """Refuse a model whose weights vLLM cannot update."""
    named = f"llm.model: {llm.model} is a {model.config.model_type}"
    if method := quantisation(model.config):
        raise InputError(
            f"{named} quantised with {method}, and vLLM accepts updates only in that format; "
            "name a bfloat16 checkpoint of it, or set llm.engine=native, which dequantises it"
        )
    if model.config.model_type == "gpt_oss" and not llm.lora_rank:
        raise InputError(
            f"{named}, and vLLM's weight reload silently keeps its old experts; "
            "set llm.lora_rank, or llm.engine=native"
        )


def _model_notes(config: Config, llm: LLMConfig, model: ModelInfo) -> Iterator[str]:
    if is_multimodal(model.config):
        yield f"{llm.model} is multimodal; its text model trains, and its export has the rest"
    if method := quantisation(model.config):
        yield f"{llm.model} is quantised with {method}; it is trained and exported dequantised"
    if note := lora.frozen_experts(model.shapes, llm):
        yield note
    if llm.chat_template and not (model.source.is_folder or model.tokenizer.chat_template):
        yield f"{llm.model} has no chat template, so prompts reach it as raw text"
    if llm.engine == "native" and config.rollout.gpus_per_worker:
        yield (
            "on a GPU, expect the built-in engine to be several times slower than "
            "llm.engine=vllm, and more so for long completions"
        )
