PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo visdom test install-check gpu-check lint docs format

demo: $(INSTALLED)
	$(BIN)/recurra train digits

# Idle OpenMP threads would spin on the other workers' cores.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n logical --maxprocesses 8 --dist loadfile

# TORCH is the requirement for torch, such as torch==2.9.0.
install-check: $(INSTALLED)
	PYTHON=$(BIN)/python .ci/install-check '$(or $(TORCH),torch)'

# Installs nothing, so it needs no network: it takes .venv if there is one, and otherwise $(PYTHON).
gpu-check: export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: RUN := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	$(RUN) -c 'import torch; torch.cuda.init()'
	RECURRA_TEST_DEVICE=cuda OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n logical --maxprocesses 16 --dist worksteal \
		$(addprefix tests/compiler/test_,functions.py steps.py random_steps.py randomness.py sequences.py) \
		$(addprefix tests/compiler/gpu/test_,on_hardware.py training.py) \
		tests/tasks/test_contract.py tests/runs/test_fit.py
	$(RUN) -m benchmarks.gpu

# The server for Visdom's test, which skips without it. It builds only with an older setuptools.
visdom: $(INSTALLED)
	$(BIN)/pip install 'setuptools<81' wheel
	$(BIN)/pip install --no-build-isolation visdom==0.2.4
	$(BIN)/python -c 'import visdom.server.app'

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lint: docs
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
