"""The `Workload` for language models: its workers, its prompts and its metrics."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from headrace.analysis.answers import Answer
from headrace.analysis.learning.history import CPU_BFLOAT16
from headrace.checkpoint.manifest import Checkpoint
from headrace.checks.check import Check, Checklist
from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.core.protocols import OnWorkers, RolloutWorker, TokenScorer
from headrace.core.types import Group, Metrics, ResourceEstimate, Shortfall, Task
from headrace.errors import InputError
from headrace.llm import metrics, resume
from headrace.llm.agents.types import AGENT
from headrace.llm.algorithms.losses import load_loss
from headrace.llm.data.demonstrations import Demonstrations
from headrace.llm.early_stop import EarlyStop
from headrace.llm.engines.vllm.arguments import arguments, share_the_drivers_gpu, transfer_of
from headrace.llm.held_out import HeldOut
from headrace.llm.learner.learner import LLMLearner
from headrace.llm.learner.scoring import TeacherWorker
from headrace.llm.model import lora
from headrace.llm.model.cpu_kernels import bfloat16_is_faster
from headrace.llm.model.job_memory import JobShape, as_overrides, cache_bytes, estimate, fit
from headrace.llm.model.learner_memory import ModelShapes
from headrace.llm.model.loading import ModelInfo, ModelSource, hub_credentials, quantisation
from headrace.llm.model.parts import is_multimodal
from headrace.llm.order import RowOrder
from headrace.llm.preflight import InputsFor, ValidatedInputs
from headrace.llm.rollout.lazy import LazyRolloutWorker
from headrace.llm.rollout.worker import LLMRolloutWorker
from headrace.llm.sources import Source
from headrace.llm.tasks import Stream, demonstration_group
from headrace.llm.teacher import Teacher, find_teacher, require_room, require_same_tokens
from headrace.runtime.address import is_on_one_machine
from headrace.runtime.roles import RoleSpec, with_factories
from headrace.telemetry.trackers import Example

# Most checkpoints hold bfloat16 values, so rounding hides an update until it has reached half of
# the gap to the next one. Adam moves a weight by at most about the learning rate in each step.
_LEAST_CHANGE_FOR_BFLOAT16 = 2e-3


def checked_workload(
    config: Config,
    llm: LLMConfig,
    inputs_for: InputsFor,
    checklist: Checklist,
    start: Checkpoint | None = None,
) -> "LLMWorkload | None":
    """Check the model and the prompts. Returns None if these or the inputs failed a check."""
    inputs = model = teacher = None
    with checklist.attempt("data"):
        inputs = inputs_for(resume.has_legacy_data(start))
        checklist.add(inputs.overlaps if inputs else [])
    with checklist.attempt("model"):
        info = (
            ModelSource(llm.model, resume.stored_commit(start, llm) or llm.revision).pinned().info()
        )
        load_loss(llm.loss)
        if llm.engine == "vllm" and config.generates:
            _require_updatable(llm, info)
        if llm.lora_rank:
            lora.targets(info.shapes, llm)
        if llm.teacher:
            teacher = find_teacher(llm.teacher, resume.teachers_version(start, llm))
            require_same_tokens(info, teacher[1], llm.teacher)
            size = f"{teacher[1].shapes.num_parameters() / 1e6:,.1f}M parameters"
            checklist.add([Check("model", "ok", f"the teacher has {size}, and the same tokens")])
        model = info
        at = "" if model.source.is_folder else f" at {(model.source.revision or '')[:12]}"
        summary = f"{model.config.model_type}, {model.shapes.num_parameters() / 1e6:,.1f}M"
        token = "; your hub token goes to the workers" if hub_credentials() else ""
        checklist.add([Check("model", "ok", f"{llm.model}{at}: {summary} parameters{token}")])
    with checklist.attempt("data"):
        if inputs and model:
            return LLMWorkload(config, llm, inputs, model, start, teacher)
    return None


class LLMWorkload:
    """A language-model job. A task is one row, and a group is the episodes that come from it."""

    saves_hf_model = True

    def __init__(
        self,
        config: Config,
        llm: LLMConfig,
        inputs: ValidatedInputs,
        model: ModelInfo,
        start: Checkpoint | None = None,
        teacher: tuple[Teacher, ModelInfo] | None = None,
    ) -> None:
        self.groups_per_step = llm.groups_per_step
        self.trains_on_samples = llm.algorithm != "sft"
        self.replace_zero_variance = llm.sample_full_batch
        self.blank_record: dict[str, Any] = {"completions": [], "finish_reasons": [], "lengths": []}
        self.env_vars = hub_credentials()
        self._config, self._model, self._teacher = config, model, teacher and teacher[0]
        self._legacy_calls = legacy = resume.has_legacy_calls(start)
        self.sources = sources = {
            name: Source(config, name, inputs, model, legacy_calls=legacy)
            for name in config.llm_sources
        }
        self._train = {name: source.train for name, source in sources.items() if source.train}
        self._resolved = {
            "revision": model.source.revision,
            "old_logprobs": resume.old_logprobs(start, llm),
        }
        if is_bfloat16 := _uses_bfloat16_on_cpu(config, llm, model, start):
            self._resolved["dtype"] = "bfloat16"
        # The loss is averaged as for an agent if any source has one.
        has_agent = any(source.llm.has_agent for source in sources.values())
        self._llm = self._for_workers(llm, agent=AGENT if has_agent else None)
        datasets = [*inputs.train.values(), *inputs.held_out.values()]
        self._state = resume.new_state(llm, self._llm, self._teacher, datasets[0].legacy, legacy)
        self._max_tokens = max(source.max_tokens for source in sources.values())
        self._held_out = HeldOut(config, sources)
        self._transfer = transfer_of(config, llm) if self.trains_on_samples else "portable"
        self.sends_directly = self._transfer != "portable"
        self._shapes = ModelShapes(model.shapes)
        self._teacher_shapes = teacher and ModelShapes(teacher[1].shapes)
        if teacher:
            require_room(teacher[1], self._max_tokens)
        self.vllm_arguments = {}
        if llm.engine == "vllm" and config.generates:
            adapted = sorted({lora.leaf(name) for name in lora.targets(model.shapes, llm)})
            cache = cache_bytes(self.job_shape())
            self.vllm_arguments = arguments(config, self._llm, self._max_tokens, cache, adapted)
        notes = [note for source in sources.values() for note in source.notes]
        notes += [*self._held_out.notes, *_model_notes(config, self._llm, model)]
        notes += [f"{check.found}; {check.fix}" for check in inputs.overlaps]
        notes += resume.holdout_notes(start, config)
        if is_bfloat16:
            notes.append(
                "this run computes in bfloat16, which was measured to be faster on its CPU; "
                "llm.dtype=float32 would override this"
            )
        if self._llm.old_logprobs == "sampler" and not llm.old_logprobs:
            notes.append("this run keeps the loss that it had: llm.old_logprobs=sampler")
        if config.held_out_sources and self._train and not config.eval.every:
            setting = "eval.holdout" if config.eval.holdout else "eval.data"
            notes.append(f"{setting} is set, but nothing is evaluated until eval.every is too")
        self.notes = list(dict.fromkeys(notes))
        self._identity = resume.identity(config, llm, model, sources, start)
        self.restore({})

    def roles(self) -> list[RoleSpec]:
        config, rollout = self._config, self.rollout_factory()
        if not config.generates:
            gpus = config.rollout.gpus_per_worker
            rollout = functools.partial(LazyRolloutWorker, rollout, self._llm, gpus)
        return with_factories(
            config, rollout=rollout, learner=self.learner_factory(), teacher=self._teacher_factory()
        )

    def sizes(self) -> ResourceEstimate:
        return estimate(self.job_shape())

    def fit_memory(self, shortfall: Shortfall) -> ResourceEstimate:
        job, sizes = fit(self.job_shape(), shortfall)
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
        sources, llm = self.sources, self._llm
        if not self._config.generates:
            llm = llm.model_copy(update={"engine": "native"})
        return functools.partial(
            LLMRolloutWorker,
            llm,
            self._config.rollout,
            {name: (self._for_workers(one.llm), one.scoring) for name, one in sources.items()},
            stop_tokens=self._model.stop_tokens.union(
                *(s.chat.stop_tokens for s in sources.values())
            ),
            legacy_calls=self._legacy_calls,
            warn_s=self._config.deadlines.warn_s,
            vllm_arguments=self.vllm_arguments,
            shares_device=share_the_drivers_gpu(self._config),
        )

    def learner_factory(self) -> Callable[..., LLMLearner]:
        llm = self._llm
        if not self.trains_on_samples:  # in SFT, the sampling settings are only an evaluation's
            llm = llm.model_copy(update={"temperature": 1.0, "top_p": 1.0, "top_k": 0})
        # vLLM gets the first weights anyway, so that a transfer that cannot work fails at once.
        # Dequantising may round differently in each dtype, and other nodes have their own files.
        is_exact = is_on_one_machine(self._config) and not quantisation(self._model.config)
        return functools.partial(
            LLMLearner,
            llm,
            self._config.learner,
            seed=self._config.seed,
            transfer=self._transfer,
            shares_gpu=self._config.rollout.colocate,
            teacher=None if self._config.teacher.workers else self._teacher,
            engines_have_model=is_exact and llm.engine == "native",
        )

    def identity(self) -> dict[str, str]:
        return self._identity

    def state(self) -> dict[str, Any]:
        order = self._order.state()  # unless it has any, a task follows from its index
        return self._state | ({"order": order} if order else {})

    def restore(self, state: dict[str, Any]) -> None:
        config, self._early_stop = self._config, EarlyStop(self._llm)
        self._order = RowOrder(
            {name: selection.rows for name, selection in self._train.items()},
            _weights(config),
            config.seed,
            by_difficulty=self._llm.draw_by_difficulty,
            max_staleness=config.rollout.max_staleness,
            state=state.get("order", {}),
        )

    def saved_rollout(self, checkpoint: Path | None) -> RolloutWorker:
        return self.rollout_factory()()  # `llm.model` already points at any checkpoint

    def saved_scorer(self) -> TokenScorer:
        return self._teacher_factory()() if self._teacher else self.learner_factory()()

    def task(self, index: int) -> Task:
        name, row, epoch = self._order.draw(index)
        source, rows = self.sources[name], self._train[name]
        about: dict[str, int | str] = {"source": name} if name else {}
        about |= {"row": row, "epoch": epoch}
        if isinstance(rows, Demonstrations):
            return Task(about, None, result=demonstration_group(rows, row, source.llm))
        sampling = self._llm.group_size, self._llm.temperature
        return Task(about, source.builder.payload(rows, row, *sampling, (Stream.TRAIN, index)))

    def eval_tasks(self, workers: int) -> list[Task]:
        return self._held_out.tasks()

    def generation_tasks(self, prompts: Iterable[Any]) -> list[Task]:
        context = self.vllm_arguments.get("max_model_len", self._model.context)
        builder = (self.sources.get("") or next(iter(self.sources.values()))).builder
        return builder.unscored(prompts, self._config.eval.temperature or 0.0, context)

    def call_envs(
        self, on_workers: OnWorkers, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        raise InputError("call_envs() is for Gymnasium; each row makes its own llm.env")

    def check(self, group: Group) -> None:
        self._early_stop.check(group)

    def summarise(self, groups: Sequence[Group]) -> Metrics:
        found = metrics.step_metrics(groups)
        found["epoch"] = self._order.epoch(max(group.id for group in groups))
        self._order.end_step(groups)
        for name in filter(None, self._train):
            found |= metrics.source_metrics(groups, name)
        if self._llm.draw_by_difficulty:
            counts = {name: self._order.rarely_drawn(name) for name in self._train}
            found["groups/rarely_drawn_rows"] = sum(counts.values())
            found |= {f"sources/{n}/groups/rarely_drawn_rows": c for n, c in counts.items() if n}
        return found

    def speed(self, groups: Sequence[Group], seconds: float) -> Metrics:
        found = {"speed/tokens_per_s": sum(t.length for g in groups for t in g.payload) / seconds}
        found |= {CPU_BFLOAT16: 1} if "dtype" in self._resolved else {}
        return found | (metrics.cache_metrics(groups) if self.trains_on_samples else {})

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

    def job_shape(self) -> JobShape:
        longest = max(self._max_tokens, *(s.longest_demonstration for s in self.sources.values()))
        prompt = longest - self._llm.max_new_tokens
        return JobShape(self._config, self._llm, self._shapes, prompt, self._teacher_shapes)

    def _teacher_factory(self) -> Callable[[], TeacherWorker]:
        gpus = self._config.teacher.gpus_per_worker
        return functools.partial(TeacherWorker, self._llm, cast(Teacher, self._teacher), gpus)

    def _for_workers(self, llm: LLMConfig, **changes: Any) -> LLMConfig:
        """Workers get no rows, and the user's code only as part of a `ScoringSpec`."""
        code: dict[str, Any] = {
            "reward": "",
            "env": None,
            "env_config": {},
            "tools": [],
            "agent": llm.agent and AGENT,
        }
        return llm.model_copy(update=code | {"data": ""} | self._resolved | changes)


def _weights(config: Config) -> dict[str, float]:
    mix = config.llm.mix if config.llm else []
    return {source.name: source.weight for source in mix} or {"": 1}


def _uses_bfloat16_on_cpu(
    config: Config, llm: LLMConfig, model: ModelInfo, start: Checkpoint | None
) -> bool:
    """Resolve `llm.dtype=auto` for a job without GPUs. A cluster's other CPUs are not measured."""
    roles = config.rollout, config.learner, config.teacher
    if llm.dtype != "auto" or any(role.gpus_per_worker for role in roles):
        return False
    if before := resume.cpu_dtype(start):
        return before == "bfloat16"
    if not llm.lora_rank and config.learner.lr * config.steps < _LEAST_CHANGE_FOR_BFLOAT16:
        return False
    is_local = llm.engine == "native" and is_on_one_machine(config)
    return is_local and bfloat16_is_faster(model.shapes.get_input_embeddings().weight.shape[1])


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
    if llm.engine == "native" and config.rollout.gpus_per_worker and config.generates:
        yield (
            "on a GPU, expect the built-in engine to be several times slower than "
            "llm.engine=vllm, and more so for long completions"
        )
