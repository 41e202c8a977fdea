# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
# The release that the tests' pinned figures were taken with. Any from 2.11 on will run Onward.
TORCH ?= torch==2.13.0

.PHONY: demo test lint docs bench

demo: .venv/demo-ready
	$(BIN)/onward drill digits steps=300 threads=1 --kills 2

test: .venv/dev-ready
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/dev-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/dev-ready
	$(BIN)/python scripts/settings_reference.py > docs/settings-reference.md

# Needs the data of examples/README.md under ONWARD_DATA. ONLY names some of benchmarks/speed.
bench: .venv/bench-ready
	$(BIN)/python benchmarks/speed $(ONLY)

.venv/demo-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev-ready: .venv/demo-ready
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/bench-ready: .venv/demo-ready
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@
