PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
QUESTION := Tom has 10 apples. He eats 3 and then buys 6 more. How many apples does he have now?

.PHONY: demo test test-slow models lint servers

demo: $(VENV)/.base
	$(BIN)/scaffolding ask "$(QUESTION)" --controller "vote(n=8)" --max-tokens 160 --seed 1

# A file stays in one process, which loads its models once. Threads that outnumber the cores would spin on each other.
# Bytecode is cached even where an image turns that off, since the tests start Python many times.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --durations 20

test: lint models
	$(PYTEST) -m "not slow"

test-slow: models
	$(PYTEST) -m slow

models: $(VENV)/.dev
	$(BIN)/python -m tests.support.fetch

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Other projects' servers, for the tests of the remote workers, which skip without them.
servers: $(VENV)/.dev
	for script in tests/servers/*.sh; do PYTHON=$(abspath $(BIN))/python bash $$script $(abspath .servers) || exit; done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ $(VENV)/.base
