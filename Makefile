# Each target makes the environment that it needs, in VENV.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests' pinned figures were taken with. Any from 2.11 on will run Onward.
TORCH ?= torch==2.13.0
# What depends most on Python's version: processes, signals, pickling, annotations and stored runs.
CORE := $(addprefix tests/, test_run.py test_seeds.py test_cli.py test_formats.py \
	data/test_loading.py data/test_workers.py run/test_health.py run/test_identity.py run/test_stops.py \
	run/test_found_state.py run/test_found_cases.py run/test_public_scripts.py run/test_several_loops.py \
	checkpoint/test_values.py checkpoint/test_manifest.py distributed/test_team.py recipes/test_tables.py \
	trainer/test_config.py trainer/test_identity.py trainer/test_kills.py)

.PHONY: demo test test-quick test-core lint docs bench

demo: $(VENV)/demo-ready
	$(BIN)/python scripts/demo.py

# The tests start many interpreters, which should find bytecode. A third worker runs while the others wait.
test: $(VENV)/dev-ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 3 --dist worksteal

test-quick: $(VENV)/dev-ready
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'

test-core: $(VENV)/test-ready
	$(BIN)/pytest -q -n 2 --dist worksteal $(CORE)

lint: $(VENV)/dev-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/dev-ready
	$(BIN)/python scripts/settings_reference.py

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
