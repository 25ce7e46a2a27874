"""Checking the metrics that `stop_at` and `checkpoint.best_metric` name."""

import difflib
from collections.abc import Collection, Iterator

from headrace.config.root import Config
from headrace.errors import InputError, abridged

_TRAINING = ("step", "restarts", "reward/mean", "reward/std")
_EVALUATION = ("version", "reward_mean", "reward_std", "length_mean")
_GYM_EVALUATION = (
    "episodes",
    "reward_mean_low",
    "reward_mean_high",
    "win_rate",
    "draw_rate",
    "loss_rate",
)
_LLM_EVALUATION = (
    *("rows", "unscored", "judged", "paired_rows", "reward_failed"),
    *("length_max", "truncation_rate", "turns_mean"),
)
# Which metrics begin with these is known only once the run has logged some.
_OPEN_PREFIXES = (
    *("async/", "completion/", "episode/", "groups/"),
    *("policy/", "rewards/", "speed/", "timing/"),
)


def is_held_out_loss(name: str) -> bool:
    """Whether a metric is one that should fall. A user's own number may be named `loss` too."""
    is_users = "/rewards/" in name or name.startswith("eval/info/")
    is_loss = name.startswith("eval/") and name.endswith("/loss") and not is_users
    return is_loss or name == "eval/loss_rate"


def named_metrics(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each setting that names a metric, with that name."""
    yield from (("stop_at", name) for name in config.stop_at)
    if config.checkpoint.best_metric:
        yield "checkpoint.best_metric", config.checkpoint.best_metric


def require_known_metrics(config: Config) -> None:
    """Refuse a metric that the run is certain never to log."""
    known, prefixes = _known(config)
    for setting, name in named_metrics(config):
        if name not in known and not name.startswith(prefixes):
            found = f"{setting}: this run has no metric {abridged(name)}"
            raise InputError(f"{found}; {closest(name, known)}")
        if name.startswith("eval/") and not config.eval.every:
            raise InputError(f"{setting} names {name}, and nothing is evaluated; set eval.every")
        if setting != "stop_at" and not name.startswith("eval/"):
            raise InputError(f"{setting} ranks evaluations; name a metric that begins with eval/")


def closest(name: str, known: Collection[str]) -> str:
    if near := difflib.get_close_matches(name[:200], known, n=3, cutoff=0.5):
        return (
            f"the closest names are {', '.join(near)}" if near[1:] else f"did you mean {near[0]}?"
        )
    return "docs/runs.md lists the metrics"


def _known(config: Config) -> tuple[list[str], tuple[str, ...]]:
    """Return the names that the run may log, and the prefixes of the others."""
    if config.gym:
        evaluation = [f"eval/{name}" for name in (*_EVALUATION, *_GYM_EVALUATION)]
        return [*_TRAINING, "env_steps", *evaluation], (*_OPEN_PREFIXES, "info/", "eval/info/")
    samples = config.eval.samples
    sizes = {samples, *(2**power for power in range(samples.bit_length()))} - {1}
    estimates = ["accuracy", "accuracy_change", *(f"pass@{k}" for k in sizes)]
    names = [name + end for name in estimates for end in ("", "_low", "_high")]
    sets = ["eval/", *(f"eval/{name}/" for name in config.set_names)]
    if config.llm and config.llm.algorithm != "grpo":
        names.append("loss")
    evaluation = [each + name for each in sets for name in (*names, *_EVALUATION, *_LLM_EVALUATION)]
    known = [*_TRAINING, "epoch", "reward/failed", "reward/correct", *evaluation]
    prefixes = [f"{each}rewards/" for each in sets]
    prefixes += [f"sources/{source.name}/" for source in config.llm.mix] if config.llm else []
    return known, (*_OPEN_PREFIXES, *prefixes)
