"""Chooses a report's charts, and turns curves into the lines that `web/charts.js` draws."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, median
from typing import Literal

from headrace.analysis.learning.finding import Finding
from headrace.analysis.report.comparison import SeedGroup
from headrace.analysis.report.curves import WITH_GRADIENT, Bin, Curves, aligned
from headrace.analysis.report.reading import Run
from headrace.analysis.settings import read_settings
from headrace.telemetry.events import Record

_POINTS_OF_LARGE_CHART, _POINTS_OF_SMALL_CHART = 1000, 300
_POINTS_OF_OVERLAID_RUNS = 100  # fewer, since noisy lines would hide each other
_SPIKE_FOR_LOG_SCALE = 20  # times the median
_TRAINING, _HELD_OUT = "training", "held out"
_GRADIENT_NORM = "policy/grad_norm"


@dataclass(frozen=True)
class _Chart:
    title: str
    metrics: dict[str, str]
    """The label of each metric's line."""
    axis: Literal["any", "from zero", "share"] = "from zero"
    section: Literal["results", "training", "speed"] = "training"
    has_spikes: bool = False


def _charts(runs: Sequence[Run]) -> Iterator[_Chart]:
    """List every chart that runs of one workload may have data for."""

    def names(kind: str) -> Iterable[str]:
        return dict.fromkeys(name for run in runs for name in run.curves.names[kind])

    def both(training: str, held_out: str) -> dict[str, str]:
        return {training: _TRAINING, held_out: _HELD_OUT}

    yield _Chart("Accuracy", both("reward/correct", "eval/accuracy"), "share", "results")
    yield _Chart("Reward", both("reward/mean", "eval/reward_mean"), "any", "results")
    outcomes = {"eval/win_rate": "won", "eval/draw_rate": "drawn", "eval/loss_rate": "lost"}
    yield _Chart("Games in an evaluation", outcomes, "share", "results")
    algorithms = {read_settings(run.folder).get("llm.algorithm") for run in runs}
    if is_sft := "sft" in algorithms:
        yield _Chart("Loss", both("policy/loss", "eval/loss"), section="results")
    if "distill" in algorithms:
        yield _Chart(
            "KL from the teacher", both("policy/teacher_kl", "eval/loss"), "any", "results"
        )
    for name in names("sets"):
        yield _Chart(f"Accuracy on {name}", {f"eval/{name}/accuracy": _HELD_OUT}, "share")
        yield _Chart(f"Loss on {name}", {f"eval/{name}/loss": _HELD_OUT}, "any")
    for name in names("sources"):
        own = f"sources/{name}/"
        yield _Chart(f"Reward on {name}", {f"{own}reward/mean": _TRAINING}, "any")
        if algorithms & {"sft", "distill"}:
            yield _Chart(f"Training loss on {name}", {f"{own}policy/loss": _TRAINING}, "any")
        else:
            yield _Chart(f"Groups of {name} with a gradient", {own + WITH_GRADIENT: ""}, "share")
    for name in (*names("rewards"), *names("numbers")):
        yield _Chart(f"rewards/{name}", both(f"rewards/{name}", f"eval/rewards/{name}"), "any")
    for name in names("infos"):
        yield _Chart(f"info/{name}", both(f"info/{name}", f"eval/info/{name}"), "any")
    if is_gym := any(run.workload == "gym" for run in runs):
        yield _Chart("Steps in an episode", both("episode/length_mean", "eval/length_mean"))
    else:
        yield _Chart("Tokens in a completion", both("completion/length_mean", "eval/length_mean"))
    yield _Chart("Truncation", both("completion/truncation_rate", "eval/truncation_rate"), "share")
    yield _Chart("Entropy, in nats", {"policy/entropy": ""})
    yield _Chart("Explained variance", {"policy/explained_variance": ""}, "any")
    yield _Chart("KL from the starting model", {"policy/kl": ""})
    yield _Chart("KL of an update", {"policy/approx_kl": ""})
    yield _Chart("Gradient norm", {_GRADIENT_NORM: ""}, has_spikes=True)
    yield _Chart("Clip fraction", {"policy/clipfrac": ""}, "share")
    yield _Chart("Logprob gap", {"policy/logprob_gap": ""})
    if not (is_gym or is_sft):  # for those, every group gives one
        yield _Chart("Groups with a gradient", {WITH_GRADIENT: ""}, "share")
    buffer = {
        "async/gen_buffer_qsize_at_wait_start": "at a step's start",
        "async/gen_buffer_maxsize": "capacity",
    }
    staleness = {"async/staleness_mean": "mean", "async/staleness_max": "max"}
    yield _Chart("Seconds per step", {"timing/step": ""}, section="speed")
    yield _Chart("Groups in the buffer", buffer, section="speed")
    yield _Chart("Staleness, in steps", staleness, section="speed")
    yield _Chart("Keep rate", {"async/keep_rate": ""}, "share", "speed")


def charts_of_run(run: Run) -> list[Record]:
    """Return a run's charts, each of which has a line for each of its metrics."""
    findings = enumerate(run.learning.findings, 1)
    marks = [_mark(found.step, str(at), _kind(found)) for at, found in findings if found.step]
    drawn = []
    for chart in _charts([run]):
        limit = _POINTS_OF_LARGE_CHART if chart.section == "results" else _POINTS_OF_SMALL_CHART
        lines = [
            line | {"label": label, "color": 1 if label == _HELD_OUT else at}
            for at, (metric, label) in enumerate(chart.metrics.items())
            if (line := _line([run.curves], metric, limit))
        ]
        nonfinite = _nonfinite_marks(run) if _GRADIENT_NORM in chart.metrics else []
        if lines or nonfinite:
            shown = [] if chart.section == "speed" else marks + nonfinite
            drawn.append(_drawn(chart, chart.title, lines, shown))
    return drawn


def charts_of_groups(groups: dict[int, SeedGroup]) -> list[Record]:
    """Return charts with a line for each group, whose key is the number of its colour."""
    members = [(color, member) for color, group in groups.items() for member in group.members]
    marks = [
        _mark(found.step, "!", f"{member.name}: {_kind(found)}", color)
        for color, member in members
        for found in member.run.learning.findings[:1]
        if found.step
    ]
    nonfinite = [mark for color, member in members for mark in _nonfinite_marks(member.run, color)]
    drawn = []
    for chart in _charts([member.run for _, member in members]):
        # The results get a held-out chart and then a training one. Others show their first metric.
        metrics = list(chart.metrics)
        for metric in metrics[::-1] if chart.section == "results" else metrics[:1]:
            lines = [
                line | {"label": group.label, "color": color}
                for color, group in groups.items()
                if (line := _overlaid_line(group, metric))
            ]
            shown = nonfinite if metric == _GRADIENT_NORM else []
            if lines or shown:
                suffix = f", {chart.metrics[metric]}" if chart.section == "results" else ""
                title = chart.title + suffix
                shown = shown + (marks if chart.section != "speed" else [])
                drawn.append(_drawn(chart, title, lines, shown))
    return drawn


def _overlaid_line(group: SeedGroup, metric: str) -> Record | None:
    curves = [member.run.curves for member in group.members]
    line = _line(curves, metric, _POINTS_OF_OVERLAID_RUNS)
    if line and line.get("spread") == "steps" and metric != _GRADIENT_NORM:
        return {key: line[key] for key in ("x", "y", "sparse")}  # it would look like a seed band
    return line


def _line(runs: Sequence[Curves], metric: str, limit: int) -> Record | None:
    """Return a metric's mean over runs, and as `low` and `high`, whatever `spread` names.

    That is the range of the "seeds", one run's 95% "interval", or the range of a bin's "steps".
    """
    having = [run.by_metric for run in runs if metric in run.by_metric]
    if not having:
        return None
    points = aligned([curves[metric] for curves in having], limit)
    line: Record = {
        "x": [max(each.step for each in bins) for bins in points],
        "y": _rounded(fmean(each.mean for each in bins) for bins in points),
        "sparse": metric.startswith("eval/"),
    }
    if len(having) > 1:
        # A mean over a bin's steps would hide a spike.
        ranges = [_range(bins, of_means=metric != _GRADIENT_NORM) for bins in points]
        return line | _spread("seeds", ranges) | {"seeds": list(map(len, points))}
    ends = [having[0].get(metric + suffix) for suffix in ("_low", "_high")]
    if line["sparse"] and all(end and end.steps == having[0][metric].steps for end in ends):
        intervals = aligned(list(filter(None, ends)), limit)
        return line | _spread("interval", [_range(bins, of_means=True) for bins in intervals])
    if any(each.low < each.high for (each,) in points):
        return line | _spread("steps", [_range(bins, of_means=False) for bins in points])
    return line


def _range(bins: list[Bin], of_means: bool) -> tuple[float, float]:
    values = [v for each in bins for v in ([each.mean] if of_means else [each.low, each.high])]
    return min(values), max(values)


def _spread(kind: str, ranges: list[tuple[float, float]]) -> Record:
    low, high = zip(*ranges, strict=True)
    return {"spread": kind, "low": _rounded(low), "high": _rounded(high)}


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def _mark(step: float, symbol: str, label: str, color: int | None = None) -> Record:
    return {"step": step, "symbol": symbol, "label": label, "color": color}


def _kind(finding: Finding) -> str:
    return finding.kind.replace("_", " ")


def _nonfinite_marks(run: Run, color: int | None = None) -> list[Record]:
    steps = run.curves.nonfinite.steps
    return [_mark(step, "\N{INFINITY}", "the gradient was not finite", color) for step in steps]


def _drawn(chart: _Chart, title: str, lines: list[Record], marks: list[Record]) -> Record:
    drawn = asdict(chart) | {"title": title, "lines": lines, "marks": marks}
    if chart.has_spikes and (norms := [y for each in lines for y in each["y"] if y]):
        highest = max(max(line.get("high") or line["y"]) for line in lines)
        if highest > _SPIKE_FOR_LOG_SCALE * median(norms):
            return drawn | {"axis": "log", "title": f"{title}, on a log scale"}
    return drawn
