"""Writes a report's page, a single file that works offline."""

import base64
import os
import re
import time
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from headrace.analysis.report.answers import read_answers
from headrace.analysis.report.charts import charts_of_groups, charts_of_run
from headrace.analysis.report.comparison import Comparison
from headrace.analysis.report.completions import sample_groups
from headrace.analysis.report.reading import Run
from headrace.analysis.videos import filmed_steps, video_file


def write_page(run: Run, path: Path | None = None) -> Path:
    """Write a run's page to `path`, or else to its `report.html`, and return where it is."""
    data = {
        "charts": charts_of_run(run),
        "usage": run.usage,
        "answers": read_answers(run.folder),
        "groups": sample_groups(run.folder),
    }
    return _write(
        path or run.folder / "report.html",
        "run.html",
        run=run,
        data=data,
        videos=_videos(run.folder),
    )


def write_comparison(comparison: Comparison, path: Path | None = None) -> Path:
    """Write a page of several runs to `path`, or else to the first run's `comparison.html`."""
    workloads = []
    # The two workloads' rewards and steps are not comparable, so each has its own charts.
    for workload, name in [("llm", "Language models"), ("gym", "Gymnasium")]:
        numbered = enumerate(comparison.groups)
        groups = {at: group for at, group in numbered if group.workload == workload}
        if groups and (charts := charts_of_groups(groups)):
            legend = [{"label": group.label, "color": color} for color, group in groups.items()]
            workloads.append({"name": name, "legend": legend, "charts": charts})
    path = path or comparison.members[0].run.folder / "comparison.html"
    return _write(path, "comparison.html", comparison=comparison, data={"workloads": workloads})


def _videos(folder: Path) -> dict[int, str]:
    """Return the first and the last evaluation's video, in base64, by their steps."""
    steps = filmed_steps(folder)
    files = {step: video_file(folder, step) for step in (*steps[:1], *steps[-1:])}
    return {step: base64.b64encode(path.read_bytes()).decode() for step, path in files.items()}


def _write(path: Path, template: str, **values: Any) -> Path:
    templates = jinja2.Environment(loader=jinja2.FunctionLoader(_own_file), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    templates.filters["capitalized"] = _capitalized
    html = templates.get_template(template).render(
        own_file=_own_file, uplot_file=_uplot_file, now=time.strftime("%Y-%m-%d %H:%M"), **values
    )
    partial = path.with_name(f".report.{os.getpid()}")  # a browser may be reading the old one
    try:
        partial.write_text(html, "utf-8", errors="replace")
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _capitalized(text: str) -> str:
    """Give a sentence its capital, unless it begins with the name of a metric or a setting."""
    return re.sub(r"^[a-z](?=[a-z-]*[ ,:])", lambda letter: letter[0].upper(), text)


def _own_file(name: str) -> str:
    return (files(__package__) / "web" / name).read_text("utf-8")


def _uplot_file(name: str) -> str:
    """Return one of uPlot's files. Importing the package that holds them would load IPython."""
    path = distribution("uplot-python").locate_file(f"uplot/static/{name}")
    return Path(str(path)).read_text("utf-8")
