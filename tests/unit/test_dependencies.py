"""pyproject.toml declares what the source imports, and the bounds that training checks."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import headrace
from headrace import Config, InputError, workloads
from paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PACKAGE_OF = {"PIL": "pillow", "pynvml": "nvidia-ml-py"}


def imports():
    for file in Path(headrace.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_every_package_that_is_imported_is_declared():
    optional = [line for extra, lines in EXTRAS.items() if extra != "dev" for line in lines]
    declared = {Requirement(line).name for line in PROJECT["dependencies"] + optional}
    modules = {name.partition(".")[0] for name in imports()} - sys.stdlib_module_names
    packages = {PACKAGE_OF.get(name, name.replace("_", "-")) for name in modules}
    assert packages - declared == {"headrace"}


def test_training_checks_the_bounds_of_the_extras():
    checked = {f"{name}>={oldest}" for name, oldest in workloads.OLDEST.items()}
    assert checked == {
        line for line in EXTRAS["train"] + EXTRAS["math"] if not line.startswith("ray")
    }


def test_packages_that_are_too_old_are_refused_together(monkeypatch):
    for name in ("math-verify", "peft", "transformers"):
        monkeypatch.setitem(workloads.OLDEST, name, "99.0")
    config = Config(llm={"model": "m", "data": "d", "reward": "math", "lora_rank": 2})
    with pytest.raises(InputError, match=r"install 'transformers>=99.0' 'peft>=99.0' 'math-verify"):
        workloads.workload_of(config)
