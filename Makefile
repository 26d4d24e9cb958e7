VENV ?= .venv
PYTHON ?= python3
# Further requirements, such as `PINS=torch==2.11.0` to test against an older torch and its Triton.
PINS ?=
BIN = $(VENV)/bin

.PHONY: run test lint

run: $(VENV)/.installed
	$(BIN)/kernelpool tune example

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e . $(PINS)
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]' $(PINS)
	touch $@ $(VENV)/.installed
