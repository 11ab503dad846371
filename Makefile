# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-cuda lint docs benchmark

demo: .venv/demo.installed
	$(BIN)/python -m experiments.demo $(ARGS)

test: .venv/test.installed
	$(BIN)/python -m pytest $(ARGS)

test-slow: .venv/test.installed .venv/benchmarks.installed .venv/docs.installed
	$(BIN)/python -m pytest -m slow $(ARGS)

test-cuda: .venv/test.installed
	$(BIN)/python -m pytest -m cuda $(ARGS)

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/docs.installed
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs

benchmark: .venv/benchmarks.installed
	$(BIN)/python -m experiments.benchmarks $(ARGS)

.venv/torch.pinned:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.16.0
	touch $@

.venv/%.installed: pyproject.toml .venv/torch.pinned
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
