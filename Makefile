# Each target makes the environment that it needs, in VENV.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests' pinned figures were taken with. Any from 2.11 on will run Onward.
TORCH ?= torch==2.13.0
# What depends most on Python's version: processes, signals, pickling, annotations and stored runs.
CORE := $(addprefix tests/, test_run.py test_seeds.py test_cli.py test_formats.py \
	data/test_loading.py data/test_workers.py loop/test_health.py loop/test_identity.py loop/test_stops.py \
	store/test_values.py store/test_manifest.py parallel/test_team.py recipes/test_tables.py \
	training/test_config.py training/test_identity.py training/test_kills.py)

.PHONY: demo test test-core lint docs bench

demo: $(VENV)/demo-ready
	$(BIN)/onward drill digits steps=300 threads=1 --kills 2

test: $(VENV)/dev-ready
	$(BIN)/pytest -q -n 2 --dist worksteal

test-core: $(VENV)/test-ready
	$(BIN)/pytest -q -n 2 --dist worksteal $(CORE)

lint: $(VENV)/dev-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/dev-ready
	$(BIN)/python scripts/settings_reference.py > docs/settings-reference.md

# Needs the data of examples/README.md under ONWARD_DATA. ONLY names some of benchmarks/speed.
bench: $(VENV)/bench-ready
	$(BIN)/python benchmarks/speed $(ONLY)

$(VENV)/demo-ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/test-ready: $(VENV)/demo-ready
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

$(VENV)/dev-ready: $(VENV)/demo-ready
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/bench-ready: $(VENV)/demo-ready
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@
