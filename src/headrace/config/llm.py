"""The settings for training a language model."""

import math
import re
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from headrace.config.judge import JudgeConfig, RateLimitConfig
from headrace.config.mix import (
    AGENTS,
    EPISODE_SETTINGS,
    OPENENV,
    Data,
    SourceConfig,
    is_mix,
    with_library_defaults,
)
from headrace.config.objects import Arguments, Code, Codes, listed
from headrace.config.section import Location, Names, Section, Text
from headrace.errors import suggest

NATIVE_MAX_NUM_SEQS = 256
MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS = 2048, 8192
_AGENT_MAX_TURNS = 64
_NATIVE_ARGS = ("kv_cache_memory_bytes", "max_num_seqs")


class EngineArgs(Section):
    """`[llm.engine_args]`: the inference engine's settings.

    With vLLM, any other key is passed on as an argument of its `AsyncEngineArgs`.
    """

    model_config = ConfigDict(extra="allow")

    kv_cache_memory_bytes: int | None = Field(None, gt=0)
    """The size of one engine's KV cache, in bytes. If unset, the cache uses at most a quarter of
    the free memory, except that vLLM on a GPU sizes it by `gpu_memory_utilization`.
    """
    max_num_seqs: int | None = Field(None, ge=1)
    """The most completions that one engine decodes at once. If unset, it is 256, or with vLLM on a
    GPU, vLLM's default for that GPU.
    """
    max_model_len: int | None = Field(None, ge=2)
    """For vLLM: the most tokens in a prompt and its completion together. If unset, it is the
    longest prompt plus `max_new_tokens`, or the episode's token limit with an environment or tools.
    """
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """For vLLM: the share of each GPU's memory that it may use. If unset, it is 0.9 times the
    worker's share of the GPU, or 0.4 if it is colocated with the learner or both run in the driver.
    """
    tensor_parallel_size: int | None = Field(None, ge=1)
    """For vLLM: the number of GPUs across which each layer is split. The product of the three
    parallel sizes must equal `rollout.gpus_per_worker`.
    """
    pipeline_parallel_size: int | None = Field(None, ge=1)
    """For vLLM: the number of pipeline stages into which the layers are divided."""
    data_parallel_size: int | None = Field(None, ge=1)
    """For vLLM: the number of copies of the model in one engine."""
    enable_prefix_caching: bool | None = None
    """For vLLM: whether requests with a common prefix share its KV cache. If unset, it is true."""
    enforce_eager: bool | None = None
    """For vLLM: if true, it skips compilation and CUDA graphs. If unset, it is true on a CPU."""
    enable_sleep_mode: bool | None = None
    """For vLLM: whether the engine frees its GPU memory while the learner trains. If unset, it is
    true under `rollout.colocate`. Set it to false there to keep the engine awake.
    """

    @property
    def processes(self) -> int:
        """The number of processes, and so of GPUs, that one engine spans."""
        sizes = self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size
        return math.prod(filter(None, sizes))


class LLMConfig(Section):
    """`[llm]`: the model, the data, the rewards, sampling, the loss and the engine."""

    model: Location
    """The model to train: a name on the Hugging Face Hub, or a folder."""
    revision: Text | None = None
    """The model's branch, tag or commit on the Hub. A resumed run keeps the commit that it began
    with.
    """
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of computation. The master weights are always float32. `auto` means bfloat16 on
    a GPU that supports it, or [on a CPU that is faster with it](language-models.md#precision), and
    float32 otherwise.
    """
    algorithm: Literal["grpo", "sft", "distill"] = "grpo"
    """What the model learns from: rewards with `grpo`, demonstrations with `sft`, or a teacher's
    logprobs of its own samples with `distill`.
    """
    teacher: Location | None = None
    """For `distill`: the model to learn from. It is a name on the Hub, a folder, a run directory or
    a checkpoint, and must have the same tokens as `model`.
    """
    distill_coef: float = Field(1.0, gt=0)
    """For `distill`: the weight of the reverse KL, beside a reward's advantage."""
    data: Data
    """The training rows: a JSONL, JSON, CSV, TSV or Parquet file, a glob or a list of them, a saved
    Hugging Face data set, `hf:NAME` for one on the Hub, or `reasoning-gym:TASK`. It may also be [a
    weighted mix](data.md#mixes) of those, or in Python the rows themselves. With an OpenEnv server,
    it is `builtin:episodes` unless set.
    """
    prompt_key: Text = "prompt"
    """The field of a row that holds the prompt, as a string or a list of chat messages. In this and
    the next two settings, a dot reaches into a field, as in `reward_model.ground_truth`.
    """
    answer_key: Text = "answer"
    """The field of a row that the built-in rewards compare a completion against."""
    completion_key: Text = "completion"
    """For `sft`: the field of a row that holds the reply to train on. A row without it needs
    `messages`.
    """
    system_prompt: Text | None = None
    """A system message to put before every prompt that has none of its own."""
    chat_template: bool = True
    """If false, prompts go to the model as raw text, without its chat template."""
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    """Extra arguments for the chat template, such as `{enable_thinking = false}`."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The most tokens in a prompt. If unset, it is the model's context length minus
    `max_new_tokens`. With an environment or tools, `max_episode_tokens` also limits the context.
    """
    skip_long_prompts: bool = False
    """If true, prompts and demonstrations that are too long are skipped and counted. If false, they
    are an error.
    """
    reward: Codes = Field(default_factory=list)
    """The reward function, or a list of them. Each is a built-in's name, `file.py:function`,
    `module:function` or a Python callable. With `reasoning-gym:` data, and no environment or agent,
    it is `reasoning_gym` unless set.
    """
    reward_weights: list[float] = Field(default_factory=list)
    """The weight of each reward function in the total reward. If empty, every weight is 1."""
    format_pattern: Text = r"<think>.*?</think>\s*<answer>.*?</answer>"
    """The regular expression that an entire completion must match to earn the built-in `format`
    reward. If the prompt has already opened `<think>`, the completion need not.
    """
    on_reward_error: Literal["skip", "lowest"] | float = "skip"
    """The reward that a completion is trained with if it could not be scored. `skip` leaves it out,
    `lowest` gives it the lowest reward in its group, and a number gives it that number.
    """
    env: Code | None = None
    """An environment for episodes of several turns: `file.py:Class`, a Python class, `skyrl:ID`,
    or `openenv:URL`.
    """
    env_config: Arguments = Field(default_factory=dict)
    """Keyword arguments for the environment."""
    tools: Codes = Field(default_factory=list)
    """The functions that the model may call. Each is `calculator`, `file.py:function` or a Python
    callable.
    """
    agent: Code | None = None
    """Your own agent, as `file.py:function` or a Python callable. It takes a row and an endpoint,
    and calls the model through OpenAI's or Anthropic's API.
    """
    agent_command: list[Text] = Field(default_factory=list)
    """An agent that is a separate program: the command and its arguments."""
    max_turns: int = Field(8, ge=1)
    """The most replies that the model may give in one episode. With an agent, it is 64 unless set.
    """
    max_episode_tokens: int = Field(4096, ge=2)
    """The most tokens in a conversation or a demonstration, including its prompt. The model's
    context length may lower this.
    """
    episode_timeout_s: float = Field(3600, gt=0)
    """An episode that has run for this many seconds gets no further turn."""
    group_size: int = Field(8, ge=1)
    """The number of completions that are sampled for each prompt. Together they form a group.
    `grpo` needs at least 2.
    """
    groups_per_step: int = Field(4, ge=1)
    """The number of groups, and so of rows, in a training batch."""
    max_new_tokens: int = Field(32, ge=1)
    """The most tokens in a completion, or in one turn of an episode."""
    temperature: float = Field(1.0, gt=0)
    """The sampling temperature. The learner divides its logits by the same value."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sampling is limited to the most likely tokens whose probabilities add up to this."""
    top_k: int = Field(0, ge=0)
    """Sampling is limited to this many of the most likely tokens. With 0, there is no limit."""
    stop: list[Text] = Field(default_factory=list)
    """Strings that end a completion. The reward function sees the text up to and including the
    string.
    """
    sample_full_batch: bool = False
    """If true, groups whose rewards are all equal, which give no gradient, are dropped and replaced
    until the batch is full.
    """
    draw_by_difficulty: bool = False
    """If true, a row whose last two groups gave no gradient is drawn in only one epoch in ten,
    until it gives one again.
    """
    no_gradient_steps: int = Field(10, ge=0)
    """The run stops once this many steps' worth of consecutive groups have given no gradient. With
    0, it never stops for that reason.
    """
    mask_truncated: bool = False
    """If true, completions that were cut off by a length or time limit count in their group's
    baseline, but not in the loss.
    """
    truncation_penalty: float = Field(0.0, ge=0)
    """The amount subtracted from the reward of a completion that was cut off, before advantages are
    computed.
    """
    overlong_buffer: int = Field(0, ge=0)
    """DAPO's soft length penalty grows over this many tokens before `max_new_tokens`. With 0, there
    is no such penalty.
    """
    overlong_penalty: float = Field(1.0, ge=0)
    """The amount that the soft length penalty subtracts from the reward at `max_new_tokens`."""
    advantage: Code = "grpo"
    """How a group's rewards become advantages: `grpo`, `dr_grpo`, `rloo`, or your own
    `file.py:function`.
    """
    loss: Code = "ppo"
    """The policy loss: `ppo`, `gspo`, `cispo`, or your own `file.py:function`."""
    loss_average: Literal["token", "sequence", "constant"] | None = None
    """How the tokens' losses are averaged: `token` weighs every token equally, `sequence` weighs
    every episode equally, and `constant` divides each episode's sum by `max_new_tokens`. If unset,
    it is `sequence` for `gspo`, `constant` for `dr_grpo`, and `token` otherwise.
    """
    clip: float = Field(0.2, gt=0, lt=1)
    """The clip range. The ratio of a token's new probability to its old one is clipped to 1 ± this.
    """
    clip_high: float | None = Field(None, gt=0)
    """A separate clip range for ratios above 1, as in DAPO. If unset, `clip` applies to both sides.
    """
    old_logprobs: Literal["recomputed", "sampler"] | None = None
    """Where the ratio's old probabilities come from: `recomputed` by the learner at the start of
    the step, or reported by the `sampler`. If unset, it is `recomputed`, except that a resumed run
    keeps what it last used.
    """
    max_importance_weight: float = Field(2.0, ge=1)
    """With `recomputed` old probabilities, each token's loss is weighted by its old probability
    divided by the sampler's. This is the cap on that weight.
    """
    kl_coef: float = Field(0.0, ge=0)
    """The weight of a KL penalty that keeps the policy close to the original `model`."""
    lora_rank: int = Field(0, ge=0)
    """The rank of a LoRA adapter to train. With 0, every weight of the model is trained."""
    lora_alpha: float | None = Field(None, gt=0)
    """The adapter's output is scaled by this divided by its rank. If unset, it is twice the rank.
    """
    lora_targets: Annotated[list[Text], Names] = Field(default_factory=list)
    """The names of the linear layers that get an adapter, such as `q_proj`. If empty, all but the
    output head do.
    """
    gradient_checkpointing: bool | None = None
    """If true, each layer is recomputed in the backward pass, to save memory. If unset, this is
    turned on when memory is short.
    """
    offload_optimizer: bool | None = None
    """If true, AdamW's moments are kept in host memory instead of on the GPU. If unset, this is
    turned on when memory is short.
    """
    minibatches: int = Field(1, ge=1)
    """The number of parts into which a batch is split, with one optimizer update for each. A group
    is never split.
    """
    updates_per_batch: int = Field(1, ge=1)
    """The number of passes over each batch. Every pass makes one update for each minibatch."""
    micro_batch_tokens: int = Field(MICRO_BATCH_TOKENS, ge=1)
    """The most tokens in one forward pass of the learner, though a longer sequence is never split.
    It affects memory use and speed, but never the gradient. For a learner on a GPU, it is 8192
    unless set, and 8192 is lowered as far as 2048 if the job would not fit.
    """
    engine: Literal["native", "vllm"] = "native"
    """The inference engine that generates completions: Headrace's own `native` engine, or `vllm`.
    """
    weight_transfer: Literal["auto", "portable"] = "auto"
    """For vLLM: how new weights reach the engine. `auto` uses vLLM's NCCL or IPC transfer where it
    can. `portable` always goes through host memory.
    """
    keep_kv_cache: bool = False
    """For vLLM: if true, running requests keep their KV cache across a weight update, instead of
    recomputing it.
    """
    engine_args: EngineArgs = Field(default_factory=EngineArgs)
    judge: JudgeConfig = Field(default_factory=JudgeConfig)
    rate_limit: RateLimitConfig = Field(default_factory=RateLimitConfig)

    @property
    def rewards(self) -> list[Any]:
        return listed(self.reward)

    @property
    def mix(self) -> list[SourceConfig]:
        """The sources of a mix, or none if `data` is one source."""
        return cast(list[SourceConfig], self.data) if is_mix(self.data) else []

    @property
    def sources(self) -> dict[str, Self]:
        """The settings for each source of a mix, by its name, or else these under the name ""."""
        return {one.name: self.model_copy(update=one.changes) for one in self.mix} or {"": self}

    def without_rows(self) -> Self:
        """Return a copy in which every source keeps its settings, and names no rows to read."""
        mix = [source.model_copy(update={"source": ""}) for source in self.mix]
        return self.model_copy(update={"data": mix or ""})

    @property
    def is_scored(self) -> bool:
        """Whether anything gives an episode a reward."""
        return bool(self.reward or self.env) or self.has_agent

    @property
    def has_turns(self) -> bool:
        return bool(self.env or self.tools) or self.has_agent

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.agent_command)

    @property
    def needs_prompt(self) -> bool:
        """Whether a row must have a prompt. An agent or an OpenEnv server may write its own."""
        return not (self.has_agent or str(self.env).startswith(OPENENV))

    @model_validator(mode="before")
    @classmethod
    def _libraries_bring_rows_or_rewards(cls, settings: Any) -> Any:
        return with_library_defaults(settings) if isinstance(settings, dict) else settings

    @model_validator(mode="before")
    @classmethod
    def _agents_make_more_calls(cls, settings: Any) -> Any:
        def with_default(table: Any) -> Any:
            has_agent = isinstance(table, dict) and any(map(table.get, AGENTS))
            return {"max_turns": _AGENT_MAX_TURNS} | table if has_agent else table

        is_unset = isinstance(settings, dict) and "max_turns" not in settings
        if is_unset and is_mix(settings.get("data")):
            settings = settings | {"data": list(map(with_default, settings["data"]))}
        return with_default(settings)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("on_reward_error", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Pydantic would give an error for each side of the union."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be skip, lowest or a number, not {value!r:.40}") from None

    @field_validator("group_size")
    @classmethod
    def _grpo_compares(cls, size: int, info: ValidationInfo) -> int:
        if size < 2 and info.data.get("algorithm") == "grpo":
            raise ValueError("should be at least 2, since GRPO compares completions")
        return size

    @field_validator("format_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            return re.compile(pattern).pattern
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression: {error}") from None

    @model_validator(mode="after")
    def _every_source_can_be_scored(self) -> Self:
        for name, source in self.sources.items():
            if problem := _scoring_problem(source):
                raise ValueError(f"in the source {name}, {problem}" if name else problem)
        return self

    @model_validator(mode="after")
    def _settings_fit_the_algorithm(self) -> Self:
        if self.algorithm == "distill" and not self.teacher:
            raise ValueError("distill needs a teacher; pass llm.teacher=...")
        if self.algorithm != "distill" and self.teacher:
            raise ValueError("teacher has no effect until algorithm is distill")
        if self.algorithm == "distill" and self.loss == "gspo":
            raise ValueError(
                "gspo gives every token of a completion the same signal, and distill needs one "
                "for each; set loss to ppo or cispo"
            )
        return self

    @model_validator(mode="after")
    def _every_setting_has_an_effect(self) -> Self:
        if self.chat_template_args and not self.chat_template:
            raise ValueError("chat_template_args has no effect with chat_template = false")
        if (self.lora_alpha or self.lora_targets) and not self.lora_rank:
            raise ValueError("lora_alpha and lora_targets have no effect until lora_rank is set")
        return self

    @model_validator(mode="after")
    def _sizes_are_consistent(self) -> Self:
        if self.minibatches > self.groups_per_step:
            raise ValueError(
                f"minibatches is {self.minibatches}, and each needs a whole group; "
                f"lower it to groups_per_step, {self.groups_per_step}, or raise that"
            )
        if self.overlong_buffer > self.max_new_tokens:
            raise ValueError(
                f"overlong_buffer is {self.overlong_buffer}, and it is a part of "
                f"max_new_tokens, {self.max_new_tokens}; lower it"
            )
        return self

    @model_validator(mode="after")
    def _engine_args_fit_the_engine(self) -> Self:
        for name, value in self.engine_args:
            if self.engine != "native" or value is None or name in _NATIVE_ARGS:
                continue
            if name in EngineArgs.model_fields:
                raise ValueError(f"engine_args.{name} is vLLM's; set llm.engine=vllm, or remove it")
            hint = suggest(name, _NATIVE_ARGS).replace("mean ", "mean llm.engine_args.")
            raise ValueError(f"the built-in engine has no engine_args.{name}; {hint}")
        return self


def _scoring_problem(llm: LLMConfig) -> str | None:
    if llm.algorithm == "grpo" and not llm.is_scored:
        return "reward is required, unless an env or agent gives one; pass llm.reward=..."
    if llm.reward_weights and len(llm.reward_weights) != len(llm.rewards):
        return f"reward_weights needs {len(llm.rewards)} numbers, one per reward"
    if llm.env and llm.tools:
        return "set env or tools, not both: an environment runs its own tools"
    if len(given := [name for name in EPISODE_SETTINGS if getattr(llm, name)]) > 1:
        return f"set {given[0]} or {given[1]}, not both: an agent runs its own episode"
    return "env_config has no effect without env" if llm.env_config and not llm.env else None
