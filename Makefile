PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the tests were written against. Empty takes whatever lighteval asks for.
TORCH ?= torch==2.13.0

.PHONY: test lint demo bench

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.installed
	$(BIN)/python docs/demo/run.py

bench: $(VENV)/.installed
	$(BIN)/python -m tests.benchmarks $(ONLY)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) 'lighteval==0.13.0' --editable '.[dev]'
	touch $@
