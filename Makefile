PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
CORES ?= 8
SCALE ?= quick
BIN := .venv/bin

.PHONY: figures claims remedies docs docs-paper test test-end-to-end test-cluster check-gpu lint bench bench-solve bench-switch bench-fit calibration ablation

figures: .venv/.requirements
	$(BIN)/snakemake --cores $(CORES) all_figures

claims remedies: .venv/.requirements
	$(BIN)/snakemake --cores $(CORES) $@

docs: claims remedies
	$(BIN)/python docs/refresh.py results/quick

docs-paper: .venv/.requirements
	$(BIN)/snakemake --cores $(CORES) all_figures figure1_relu3 stages claims \
		--config scale=paper 'claim_seeds=[0,1,2]'
	$(BIN)/python docs/refresh.py results/paper

test: .venv/.requirements-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-end-to-end: .venv/.requirements-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m end_to_end

test-cluster: .venv/.requirements-dev
	$(BIN)/pytest -m cluster tests/cluster

check-gpu: .venv/.requirements-gpu
	$(BIN)/python benchmarks/check_gpu.py results/check-gpu.log --scale $(SCALE)

lint: .venv/.requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/snakefmt --check Snakefile rules
	$(BIN)/snakemake --lint

bench: .venv/.requirements-bench
	$(BIN)/python benchmarks/steps.py results/benchmarks/steps.csv

bench-solve: .venv/.requirements-bench
	$(BIN)/python benchmarks/solve.py results/benchmarks/solve.csv

bench-switch: .venv/.requirements
	$(BIN)/python benchmarks/guard.py results/benchmarks/guard.csv
	$(BIN)/python benchmarks/switch.py results/benchmarks/switch.csv

bench-fit: .venv/.requirements
	$(BIN)/python benchmarks/fit.py results/benchmarks/fit.csv

calibration ablation: .venv/.requirements
	$(BIN)/python benchmarks/$@.py results/benchmarks/$@.csv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.%: envs/%.txt envs/requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -r $<
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
