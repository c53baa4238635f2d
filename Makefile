PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint check-python

demo: .venv/installed
	$(BIN)/python -m orchestrator strategy=pipeline model=t5 world=4

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# Uses the packages that $(PYTHON) already has, and accepts Python 3.12, which GPU containers ship.
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make test-gpu needs a GPU that PyTorch sees')"
	$(PYTHON) -m pytest tests/gpu --numprocesses 8
	$(PYTHON) -m benchmarks.gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p orchestrator -p benchmarks

# `$(error)` prints one line, where a failing recipe would add make's own message.
check-python:
	$(if $(shell $(PYTHON) -c "import sys; sys.version_info >= (3, 15) and print('ok')" 2>/dev/null),,\
	$(error Python 3.15 or newer is required, and $(PYTHON) is not; run make PYTHON=/path/to/python3.15))

.venv/installed: pyproject.toml constraints.txt | check-python
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev,deepspeed]"
	touch $@
