PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the tests were written against. Empty takes whatever lighteval asks for.
TORCH ?= torch==2.13.0
HARNESSES ?= lighteval==0.13.0 lm-eval==0.4.13 inspect-ai==0.3.298

OLD := $(addprefix .versions/,lm-eval-0.4.8 inspect-ai-0.3.241 inspect-ai-0.3.297)
# The libraries of their time, where today's would not import.
WITH_inspect-ai-0.3.241 := agent-client-protocol==0.10.1 openai==2.40.0
WITH_lm-eval-0.4.8 := transformers==4.57.1 huggingface_hub==0.36.0 tokenizers==0.22.1 \
	datasets==3.6.0 peft==0.17.1

# The oldest libraries have wheels only for the oldest Python that evalcache supports.
OLDEST_PYTHON ?= python3.10
OLDEST := .versions/oldest
UV := .versions/uv/bin/uv

QUICK := $(wildcard tests/test_*.py) $(addprefix tests/,cli store runs leaks) \
	$(addprefix tests/identity/,test_models.py test_secrets.py)

# As after an install, or each of the many processes that tests start would compile the package.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: check test test-all test-extended test-oldest test-versions test-vllm lint demo bench

check: lint
	$(BIN)/pytest -n 2 -q -rfE -m "not slow and not extended" -p tests.support.no_harness \
		$(QUICK) tests/owner tests/hooks tests/docs/test_pages.py

test: lint
	$(BIN)/pytest -n 2 --dist loadfile -m "not extended"

test-all: test test-extended

test-extended: $(OLD)
	$(BIN)/pytest -n 2 --dist loadfile -m extended

# These quick tests run with each dependency at the floor that pyproject.toml declares.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -q -rfE -m "not slow" -p tests.support.no_harness \
		$(QUICK) tests/upgrade

# The first install is a constraint on the second, or pytest would raise the floors that it shares.
$(OLDEST)/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python $(OLDEST_PYTHON) $(OLDEST)
	$(UV) pip install --python $(OLDEST) --resolution lowest-direct --editable '.[s3,tokens]'
	$(UV) pip freeze --quiet --python $(OLDEST) --exclude-editable > $(OLDEST)/floors.txt
	$(UV) pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/floors.txt \
		filelock httpx hypothesis openai pytest
	touch $@

$(UV):
	$(PYTHON) -m venv .versions/uv
	.versions/uv/bin/pip install --quiet uv

# The contract suite on the oldest harnesses, and then on the newest.
# lm-eval 0.4.8 takes no images with an API model.
test-versions: $(OLD)
	PYTHONPATH=$(CURDIR)/.versions/lm-eval-0.4.8 $(BIN)/pytest tests/adapters/contract \
		-k "(lm_eval or LmEval) and not equal_image"
	PYTHONPATH=$(CURDIR)/.versions/inspect-ai-0.3.241 $(BIN)/pytest tests/adapters/contract -k inspect
	$(BIN)/pytest tests/adapters/contract tests/versions

# An older harness, to put on PYTHONPATH before the environment's own.
.versions/%: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@.part $(subst -0.,==0.,$*) $(WITH_$*)
	mv $@.part $@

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
