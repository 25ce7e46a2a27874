import math
import os
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from headrace.config.objects import Arguments, Code, Codes, listed
from headrace.config.section import Names, Section
from headrace.errors import suggest

Text = Annotated[str, Field(min_length=1)]
Location = Annotated[
    Text, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
]


class EngineArgs(Section):
    """For vLLM, any other key is passed on as an argument of `AsyncEngineArgs`."""

    model_config = ConfigDict(extra="allow")

    kv_cache_memory_bytes: int | None = Field(None, gt=0)
    """Memory for one engine's keys and values. Unset: at most a quarter of what is free."""
    max_num_seqs: int | None = Field(None, ge=1)
    """Most completions that one engine decodes at once. Unset: 256, or vLLM's own for its GPU."""
    max_model_len: int | None = Field(None, ge=2)
    """vLLM. Unset: the longest prompt and `max_new_tokens`."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """vLLM: its share of each GPU. Unset: 0.9 of `gpus_per_worker`, or 0.4 beside a learner."""
    tensor_parallel_size: int | None = Field(None, ge=1)
    """vLLM. The three sizes multiply to `rollout.gpus_per_worker`."""
    pipeline_parallel_size: int | None = Field(None, ge=1)
    """vLLM."""
    data_parallel_size: int | None = Field(None, ge=1)
    """vLLM."""
    enable_prefix_caching: bool | None = None
    """vLLM. Unset: true."""
    enforce_eager: bool | None = None
    """vLLM: skip compiling and CUDA graphs. Unset: true on a CPU."""
    enable_sleep_mode: bool | None = None
    """vLLM. Unset: true under `rollout.colocate`, where false keeps the engine awake."""

    @property
    def processes(self) -> int:
        sizes = self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size
        return math.prod(filter(None, sizes))


NATIVE_MAX_NUM_SEQS = 256
_NATIVE_ARGS = ("kv_cache_memory_bytes", "max_num_seqs")


class LLMConfig(Section):
    model: Location
    """A Hugging Face name, or a folder."""
    revision: Text | None = None
    """The model's branch, tag or commit on the hub. A run keeps the commit that it began with."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Compute precision, over float32 master weights; `auto` is bfloat16 where a GPU has it."""
    data: Location
    """Training rows: JSONL, JSON, CSV, TSV, Parquet, a saved data set, or `hf:NAME`."""
    prompt_key: Text = "prompt"
    """The field with the prompt: a string, or a list of chat messages."""
    answer_key: Text = "answer"
    """The field that built-in rewards compare against."""
    system_prompt: Text | None = None
    """Put before every prompt that has no system message of its own."""
    chat_template: bool = True
    """False: feed prompts to the model as raw text."""
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template, such as `{enable_thinking = false}`."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Longest prompt. Unset: the model's context less `max_new_tokens`."""
    skip_long_prompts: bool = False
    """True: skip and count over-long prompts instead of refusing them."""
    reward: Codes = Field(default_factory=list)
    """One or a list of: a built-in, `file.py:function`, `module:function`, a Python callable."""
    reward_weights: list[float] = Field(default_factory=list)
    """One for each reward. Empty: all are 1."""
    format_pattern: Text = r"<think>.*?</think>\s*<answer>.*?</answer>"
    """The regular expression that the `format` reward matches a whole completion against."""
    env: Code | None = None
    """For episodes of several turns: `file.py:Class`, a Python class, or `skyrl:ID`."""
    env_config: Arguments = Field(default_factory=dict)
    """Keyword arguments for it."""
    tools: Codes = Field(default_factory=list)
    """Functions that the model may call: `calculator`, `file.py:function`, a Python callable."""
    max_turns: int = Field(8, ge=1)
    """Most replies of the model in an episode."""
    max_episode_tokens: int = Field(4096, ge=2)
    """Longest conversation, prompt included. The model's context may lower it."""
    episode_timeout_s: float = Field(3600, gt=0)
    """An episode that is this old gets no further turn."""
    group_size: int = Field(8, ge=2)
    """Completions of each prompt."""
    groups_per_step: int = Field(4, ge=1)
    """Prompts in a training batch."""
    max_new_tokens: int = Field(32, ge=1)
    """Longest completion, or turn."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits, in the sampler and the learner alike."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the likeliest tokens; 0 is all."""
    stop: list[Text] = Field(default_factory=list)
    """Strings that end a completion. The reward sees the text up to and including the string."""
    sample_full_batch: bool = False
    """True: drop and replace zero-variance groups until the batch is full."""
    no_gradient_steps: int = Field(10, ge=0)
    """Stop once this many steps' worth of groups in a row give no gradient; 0 never stops."""
    mask_truncated: bool = False
    """True: completions cut off for length or time count in the baseline, but not in the loss."""
    truncation_penalty: float = Field(0.0, ge=0)
    """Subtracted from a cut-off completion's reward before advantages are computed."""
    overlong_buffer: int = Field(0, ge=0)
    """DAPO's soft length penalty grows over this many tokens before `max_new_tokens`; 0 is off."""
    overlong_penalty: float = Field(1.0, ge=0)
    """What that penalty subtracts from the reward at `max_new_tokens`."""
    advantage: Code = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, or your own `file.py:function`."""
    loss: Code = "ppo"
    """`ppo`, `gspo`, `cispo`, or your own `file.py:function`."""
    loss_average: Literal["token", "sequence", "constant"] | None = None
    """Unset: `sequence` for `gspo`, `constant` for `dr_grpo`, and else `token`."""
    clip: float = Field(0.2, gt=0, lt=1)
    """The ratio to the old probability is clipped to 1 ± this."""
    clip_high: float | None = Field(None, gt=0)
    """Another width for the upper side, as in DAPO."""
    old_logprobs: Literal["recomputed", "sampler"] | None = None
    """What the clip is centred on. Unset: `recomputed`, or what a resumed run last used."""
    max_importance_weight: float = Field(2.0, ge=1)
    """With `recomputed`, the cap on a token's old probability over the sampler's."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of a KL penalty toward `model`."""
    lora_rank: int = Field(0, ge=0)
    """Train a LoRA adapter of this rank; 0 trains every weight."""
    lora_alpha: float | None = Field(None, gt=0)
    """The adapter is scaled by this over its rank. Unset: twice the rank."""
    lora_targets: Annotated[list[Text], Names] = Field(default_factory=list)
    """Names of linear layers, such as `q_proj`. Empty: all but the head."""
    gradient_checkpointing: bool | None = None
    """True: compute each layer again in the backward pass. Unset: if memory needs it."""
    offload_optimizer: bool | None = None
    """True: keep AdamW's moments on the host, off the GPU. Unset: if memory needs it."""
    minibatches: int = Field(1, ge=1)
    """Parts of a batch, of whole groups, with an optimizer update for each."""
    updates_per_batch: int = Field(1, ge=1)
    """Passes over each batch, and so updates on each of its minibatches."""
    micro_batch_tokens: int = Field(2048, ge=1)
    """Tokens in one forward pass of the learner. Changes memory and speed, never the gradient."""
    engine: Literal["native", "vllm"] = "native"
    """What generates completions."""
    weight_transfer: Literal["auto", "portable"] = "auto"
    """vLLM: `auto` uses its NCCL or IPC transfer where it can; `portable` goes through the host."""
    keep_kv_cache: bool = False
    """vLLM. True: running requests keep their keys and values across a weight update."""
    engine_args: EngineArgs = Field(default_factory=EngineArgs)

    @property
    def rewards(self) -> list[Any]:
        return listed(self.reward)

    @property
    def has_turns(self) -> bool:
        return bool(self.env or self.tools)

    @field_validator("format_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None

    @model_validator(mode="after")
    def _something_gives_a_reward(self) -> "LLMConfig":
        if not (self.reward or self.env):
            raise ValueError("reward is required, unless an env gives one; pass llm.reward=...")
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"reward_weights needs {len(self.rewards)} numbers, one a reward")
        if self.env and self.tools:
            raise ValueError("set env or tools, not both: an environment runs its own tools")
        if self.env_config and not self.env:
            raise ValueError("env_config has no effect without env")
        return self

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _template_args_need_a_template(self) -> "LLMConfig":
        if self.chat_template_args and not self.chat_template:
            raise ValueError("chat_template_args has no effect with chat_template = false")
        return self

    @model_validator(mode="after")
    def _lora_settings_need_a_rank(self) -> "LLMConfig":
        if (self.lora_alpha or self.lora_targets) and not self.lora_rank:
            raise ValueError("lora_alpha and lora_targets have no effect until lora_rank is set")
        return self

    @model_validator(mode="after")
    def _parts_fit_their_wholes(self) -> "LLMConfig":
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
    def _engine_args_fit_the_engine(self) -> "LLMConfig":
        given = [name for name, value in self.engine_args if value is not None]
        for name in given if self.engine == "native" else []:
            if name in EngineArgs.model_fields and name not in _NATIVE_ARGS:
                raise ValueError(f"engine_args.{name} is vLLM's; set llm.engine=vllm, or remove it")
            if name not in _NATIVE_ARGS:
                hint = suggest(name, _NATIVE_ARGS).replace("mean ", "mean llm.engine_args.")
                raise ValueError(f"the built-in engine has no engine_args.{name}; {hint}")
        return self
