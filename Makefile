PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo visdom test lint format

demo: $(INSTALLED)
	$(BIN)/recurra train digits

test: lint
	$(BIN)/pytest

# The server for Visdom's test, which skips without it. It builds only with an older setuptools.
visdom: $(INSTALLED)
	$(BIN)/pip install 'setuptools<81' wheel
	$(BIN)/pip install --no-build-isolation visdom==0.2.4
	$(BIN)/python -c 'import visdom.server.app'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
