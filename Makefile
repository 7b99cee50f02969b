PYTHON ?= python3
BIN := .venv/bin
NSYS := .tools/nsys/nsight-compute-2026.1.0/host/target-linux-x64/nsys
BIOME := .tools/biome/bin/biome
unexport PYTHONDONTWRITEBYTECODE # the tests start hundreds of processes, which would each compile traceql anew
export PATH := $(PATH):$(abspath $(dir $(NSYS))):$(abspath .tools/gecko/bin)

.PHONY: demo quick test lint notebooks recipes accuracy fuzz bench docs snapshots fixtures nsys geckodriver

demo: .venv/.base
	$(BIN)/traceql inspect fixtures/synthetic/idle-window.sqlite fixtures/synthetic/rl-offload.json.gz
	@echo
	$(BIN)/traceql whatif fixtures/synthetic/rl-offload.json.gz --without offload --faster gemm=2

quick: .venv/.dev
	$(BIN)/pytest -q -n 2 $(patsubst %,tests/test_%.py,snapshots steps formats timers sql public_surface)

test: .venv/.dev nsys geckodriver
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.dev $(BIOME)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIOME) ci --error-on-warnings

notebooks: .venv/.notebook
	$(BIN)/jupyter lab --ip 127.0.0.1 --LabApp.news_url=None --LabApp.extension_manager=readonly \
		$(if $(filter 0,$(shell id -u)),--allow-root) \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate notebooks/1-tour.ipynb

recipes: .venv/.dev nsys
	$(BIN)/pytest -vs tests/test_recipes.py

accuracy: .venv/.dev
	$(BIN)/python -m benchmarks.accuracy $(ONLY)

fuzz: .venv/.dev
	$(BIN)/python -m tests.fuzzing traces $(or $(CASES),100000)
	for kind in logs xla ascend rocprof rocprofv3 dumps snapshots; do $(BIN)/python -m tests.fuzzing $$kind $(or $(CASES),20000) || exit; done

bench: .venv/.dev nsys
	$(BIN)/python -m benchmarks $(ONLY)

docs: .venv/.base
	$(BIN)/python -m docs.generate

snapshots: .venv/.dev
	UPDATE_SNAPSHOTS=1 $(BIN)/pytest -q tests/test_snapshots.py

fixtures: .venv/.dev nsys
	$(BIN)/python -m fixtures.stories
	$(BIN)/python -m fixtures.endings
	$(BIN)/python -m fixtures.record

# Optional: without nsys or geckodriver, the tests that need them are skipped.
nsys:
	@command -v nsys >/dev/null || test -n "$$TRACEQL_NSYS" || ! command -v micromamba >/dev/null || \
		micromamba create -q -y -p $(abspath .tools/nsys) -c conda-forge --no-deps nsight-compute=2026.1.0.9 || true

geckodriver:
	@command -v geckodriver >/dev/null || ! command -v firefox-esr >/dev/null || ! command -v micromamba >/dev/null || \
		micromamba create -q -y -p $(abspath .tools/gecko) -c conda-forge geckodriver || true

$(BIOME):
	micromamba create -q -y -p $(abspath .tools/biome) -c conda-forge biome=2.4.10

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	@touch $@

.venv/.dev .venv/.notebook: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	@touch $@
