PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the tests were written against. Empty takes whatever lighteval asks for.
TORCH ?= torch==2.13.0
HARNESSES ?= lighteval==0.13.0 lm-eval==0.4.13 inspect-ai==0.3.298

.PHONY: test test-vllm lint demo bench

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

# VLLM_VENV is an environment that has vLLM, pytest and this package with its harnesses.
test-vllm:
	$(VLLM_VENV)/bin/pytest tests/vllm -o addopts=-ra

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
	$(BIN)/pip install --quiet $(TORCH) $(HARNESSES) --editable '.[dev]'
	touch $@
