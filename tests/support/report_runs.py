"""Run directories with chosen records, and the data of their pages."""

import json
import shutil
import tomllib

import tomli_w

from paths import ROOT

RELEASED = ROOT / "tests/released/1"


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def stored_run(folder, metrics=None, like="llm", **changes):
    """Copy a released run, with other metrics and settings. A section's changes are merged."""
    shutil.copytree(RELEASED / like, folder, ignore=shutil.ignore_patterns("checkpoints"))
    if metrics is not None:
        write_lines(folder / "metrics.jsonl", metrics)
    settings = tomllib.loads((folder / "config.toml").read_text())
    for name, value in changes.items():
        settings[name] = settings[name] | value if isinstance(value, dict) else value
    (folder / "config.toml").write_text(tomli_w.dumps(settings))
    return folder


def answer(row, *correct, **changes):
    """A line of `evals/step-N.jsonl`, with a completion for each of `correct`."""
    return {
        "set": "eval",
        "row": row,
        "prompt": f"question {row}",
        "completions": [f"{'right' if each else 'wrong'} {row}" for each in correct],
        "rewards": list(map(float, correct)),
        "correct": list(correct),
        "reasons": [None if each else "no match" for each in correct],
    } | changes


def page_data(path):
    html = path.read_text("utf-8")
    return json.loads(html.partition('id="data">')[2].partition("</script>")[0])


def by_title(charts):
    return {chart["title"]: chart for chart in charts}
