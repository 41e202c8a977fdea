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

GPU_VENV ?= build/gpu
GPU_PYTHON := $(GPU_VENV)/bin/python

.PHONY: demo test test-quick test-core lint docs bench gpu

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

# Uses the torch that PYTHON has. Every part runs, and any that fails makes the target fail.
gpu: $(GPU_VENV)/ready
	@gpus=$$($(GPU_PYTHON) -c 'import torch; print(torch.cuda.device_count())'); failed=; \
	[ "$$gpus" -gt 0 ] || { echo 'torch finds no CUDA GPU. `onward doctor` checks a CPU.'; exit 1; }; \
	$(GPU_PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node $$gpus \
		-m onward doctor $(GPU_VENV) || failed="$$failed doctor"; \
	$(GPU_PYTHON) benchmarks/speed/transformer.py || failed="$$failed benchmark"; \
	$(GPU_PYTHON) -m pytest -q -n 6 --dist worksteal tests/test_gpu.py || failed="$$failed tests"; \
	[ -z "$$failed" ] || { echo "Failed:$$failed"; exit 1; }

$(GPU_VENV)/ready: pyproject.toml
	$(PYTHON) scripts/gpu_environment.py $(GPU_VENV)
	touch $@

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
