"""Warnings about valid settings: those that a run ignores, and secrets that it will not save.

Earlier releases ran with these settings, so they are not refused.
"""

from collections.abc import Iterator

from headrace.config.root import Config, redaction
from headrace.config.schema import settings_of, values_of
from headrace.config.secrets import VARIABLE, setting_at

_NOT_FOR_SFT = (
    *("group_size", "sample_full_batch", "mask_truncated", "truncation_penalty", "overlong_buffer"),
    *("advantage", "loss", "clip", "clip_high", "max_importance_weight", "kl_coef"),
)


def remarks(config: Config) -> Iterator[tuple[str, str]]:
    """Yield what was found, and its fix."""
    fields, values = settings_of(Config), values_of(config)
    for reason, names in _ignored(config):
        # A stored config.toml spells out every default.
        given = [n for n in names if values[n] != fields[n].get_default(call_default_factory=True)]
        for name in given:
            yield f"{name} has no effect {reason}", "remove it"
    if names := list(dict.fromkeys(map(setting_at, redaction(config).keys))):
        fix = f"give it again to resume, or write {VARIABLE}NAME to name an environment variable"
        yield f"the secret in {' and in '.join(names)} is not saved with the run", fix


def _ignored(config: Config) -> Iterator[tuple[str, list[str]]]:
    if not config.eval.every:
        yield "until eval.every is set", ["eval.workers", "eval.parallel"]
    elif not config.evaluates_in_parallel:
        yield "while stop_at names an evaluation's metric", ["eval.parallel"]
    if gym := config.gym:
        yield "in a Gymnasium run", ["eval.samples", "eval.temperature", "eval.pass_reward"]
        if config.rollout.reward_processes:  # with 0, the run does as it was told
            yield "in a Gymnasium run", ["rollout.reward_processes"]
        if not gym.recurrent:
            yield "until gym.recurrent is set", ["gym.sequence_length"]
        if gym.model:
            yield "with your own gym.model", ["gym.hidden", "gym.activation"]
    if llm := config.llm:
        for_gym = ["eval.episodes", "eval.deterministic", "eval.max_episode_steps"]
        for_gym += ["eval.video", "eval.opponent"]
        yield "in a language-model run", for_gym
        if llm.engine != "vllm":
            yield "without llm.engine=vllm", ["llm.weight_transfer", "llm.keep_kv_cache"]
        sources = config.llm_sources.values()
        rewards = [reward for source in sources for reward in source.rewards]
        if llm.algorithm == "sft":
            yield "with llm.algorithm=sft", [f"llm.{name}" for name in _NOT_FOR_SFT]
        else:
            yield "without llm.algorithm=sft", ["llm.completion_key"]
        if llm.algorithm != "grpo":
            yield f"with llm.algorithm={llm.algorithm}", ["llm.draw_by_difficulty"]
        if llm.algorithm != "distill":
            yield "without llm.algorithm=distill", ["llm.distill_coef"]
        if not config.generates:
            yield "in SFT without a reward to evaluate", ["rollout.gpus_per_worker", "llm.engine"]
        if not any(source.has_turns for source in sources):
            for_turns = ["llm.max_turns", "llm.episode_timeout_s"]
            for_turns += [] if llm.algorithm == "sft" else ["llm.max_episode_tokens"]
            yield "without llm.env, llm.tools or an agent", for_turns
        if not llm.overlong_buffer:
            yield "until llm.overlong_buffer is set", ["llm.overlong_penalty"]
        if "format" not in rewards:
            yield "without the built-in format reward", ["llm.format_pattern"]
        if "judge" not in rewards:
            yield "without the built-in judge reward", ["llm.judge.base_url", "llm.judge.rubric"]
