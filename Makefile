PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test slow-test lint wheel-test floor-test

demo: .venv/.runs
	$(BIN)/python examples/demo.py

test: .venv/.develops
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist loadfile -m "not slow"

slow-test: .venv/.develops
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto -m slow

lint: .venv/.develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-test: .venv/.develops
	$(BIN)/python tests/check_wheel.py

floor-test: .venv/.develops
	$(BIN)/python tests/check_floors.py

.venv/.runs: pyproject.toml setup.py $(wildcard cimc/kernels/csrc/*)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.develops: .venv/.runs
	$(BIN)/pip install --quiet --editable '.[dev]' --editable examples/isaac --editable examples/rewrites
	touch $@
