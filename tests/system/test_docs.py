"""The docs' examples run as they are written, and produce what the docs say."""

import json
import math
import shlex
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from doc_pages import code_blocks
from headrace import trainer
from headrace.cli import app
from headrace.config.root import changed
from paths import ROOT

# The examples on the other pages need GPUs, a cluster or a failed job.
RUN = ["tasks", "language-models", "gymnasium", "migrating", "runs", "report", "python", "sft"]
RUN += ["self-play", "deploying"]
STEPS = 2


def commands(text):
    """The arguments of each `headrace` command in a shell example."""
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [words[1:] for words in lines if words[:1] == ["headrace"]]


def results(output):
    """A command's `label   value` lines."""
    columns = (line.partition("  ") for line in output.splitlines())
    return {label: value.strip() for label, _, value in columns}


def check_train(arguments, output):
    checkpoint = Path(results(output)["checkpoint"])
    assert json.loads((checkpoint / "checkpoint.json").read_text())["step"] == STEPS
    lines = map(json.loads, (checkpoint.parents[1] / "metrics.jsonl").read_text().splitlines())
    trained = [line for line in lines if line["step"]]
    assert [line["step"] for line in trained] == [*range(1, STEPS + 1)]
    assert all(math.isfinite(line["policy/loss"]) for line in trained)


def check_eval(arguments, output):
    shown = results(output)
    assert shown["version"] == str(STEPS)
    assert math.isfinite(float(shown["reward mean"]))
    if "eval.episodes=100" in arguments:
        assert shown["episodes"] == "100"
    if "eval.samples=4" in arguments:
        assert "pass@4" in shown


def check_export(arguments, output):
    if "--onnx" in arguments:  # the page's next example runs it
        assert results(output)["outputs"] == "action int64[batch]"
        return
    folder = arguments[-1]
    _, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    assert AutoTokenizer.from_pretrained(folder).chat_template


def check_report(arguments, output):
    shown = results(output)
    assert Path(shown["report"]).stat().st_size
    assert json.loads(Path(shown["trace"]).read_text())


def check_probe(arguments, output):
    assert "too hard" in output
    assert "llm.algorithm=sft" in output


CHECKS = {"train": check_train, "eval": check_eval, "export": check_export, "report": check_report}
CHECKS["probe"] = check_probe


def check_variables(variables):
    """Check what the Python examples so far have assigned."""
    if "metrics" in variables:
        assert math.isfinite(variables["metrics"]["policy/loss"])
    if "path" in variables:
        assert (variables["path"] / "checkpoint.json").is_file()
    if policy := variables.get("policy"):
        assert policy.action_space.contains(policy.act([0.0] * 4))
    if "actions" in variables:
        assert variables["info"]["action_mask"][variables["actions"][0]]
    if "action" in variables:
        assert variables["action"] in (0, 1)


@pytest.mark.parametrize("name", RUN)
def test_the_examples_run(name, model_folder, tmp_path, monkeypatch):
    """They run as written, except that each trains for two steps, on a tiny model, without Ray."""

    def shrunk(config):
        small = {"steps": STEPS, "rollout.workers": 0, "eval.parallel": False, "eval.workers": 0}
        if config.llm:
            small |= {
                "llm.model": model_folder("long-llama"),
                "llm.max_new_tokens": 4,
                "llm.group_size": 2,
                "eval.every": 0,
                "rollout.reward_processes": 0,
            }
        return changed(config, small)

    monkeypatch.setattr(trainer, "resolved", shrunk)
    monkeypatch.setattr("headrace.probe.job.resolved", shrunk)
    monkeypatch.chdir(tmp_path)
    variables, ran = {"__name__": "example"}, 0
    for file, language, text in code_blocks(ROOT / f"docs/{name}.md"):
        if file:
            Path(file).write_text(text)
        elif language == "python" and "tune" not in text:  # the Gymnasium tests cover Tune
            exec(text, variables)
            check_variables(variables)
            ran += 1
        elif language == "sh":
            for command, *arguments in commands(text):
                result = CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)
                assert result.exit_code == 0, result.output
                CHECKS[command](arguments, result.stdout)
                ran += 1
    assert ran
