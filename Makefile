VENV ?= .venv
PYTHON ?= $(or $(shell command -v python$(file < .python-version)),python3)
# Further requirements, such as `PINS=torch==2.11.0` to test against an older torch and its Triton.
PINS ?=
BIN = $(VENV)/bin
TARGETS ?= sm_90,gfx942,gfx950,gfx1201
PACK = src/kernelpool/data/general.pack

.PHONY: run test lint dist

run: $(VENV)/.installed
	$(BIN)/kernelpool tune example

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dist: $(VENV)/.installed-release
	rm -rf dist
	trap 'rm -f $(PACK)' EXIT && \
	    $(BIN)/kernelpool pack build --no-winners --target $(TARGETS) -o $(PACK) && $(BIN)/python -m build -q
	$(BIN)/python release/check_wheel.py dist/*.whl $(TARGETS)
	PYTHON=$(PYTHON) release/smoke_test.sh dist/*.whl $(PINS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e . $(PINS)
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]' $(PINS)
	touch $@ $(VENV)/.installed

$(VENV)/.installed-release: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[release]' $(PINS)
	touch $@ $(VENV)/.installed
