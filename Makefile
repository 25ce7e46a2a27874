PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-gpu bench-llm docs

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/headrace train arithmetic

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

test-gpu: install
	$(BIN)/pytest -m gpu tests/gpu

bench-llm: install .venv-trl/.installed
	$(BIN)/python -u benchmarks/llm/bench.py --peer .venv-trl/bin/python $(ARGS)

.venv-trl/.installed: benchmarks/llm/requirements.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python -m pip install --quiet --requirement $<
	touch $@

docs: install
	$(BIN)/python docs/settings.py > docs/settings.md
