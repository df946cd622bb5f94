# `make help` lists the targets. Each creates .venv as needed. To use another environment, add PYTHON=python.

PYTHON ?= .venv/bin/python
SCALE = paper
RUNS = runs
OUT = results
RUN =
SEEDS =
ARGS =

OWN := $(filter .venv/bin/python,$(PYTHON))
SEG := $(if $(OWN),.venv/.seg)
BASE := $(if $(OWN),.venv/.base)
FULL := $(if $(OWN),.venv/.full)

# A variable's text as one shell word. Neither make nor the shell expands anything in it.
quoted = '$(subst ','\'',$(value $1))'
unexport SCALE RUNS OUT RUN SEEDS ARGS
TABLES = $(PYTHON) -m localformer.cli.tables --scale=$(call quoted,SCALE) --runs=$(call quoted,RUNS) \
	--out=$(call quoted,OUT) --run=$(call quoted,RUN) --seeds=$(call quoted,SEEDS) --args=$(call quoted,ARGS)

.DEFAULT_GOAL := help
.PHONY: help install demo test lint tables status $(addprefix table,1 2 3 4 5 6 7 8)

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z].*## / {printf "  %-22s %s\n", $$1, $$2}' Makefile
	@echo 'Tables take: SCALE=paper|small|smoke RUN=local|slurm SEEDS="0 1 2" RUNS=runs OUT=results ARGS="key=value ..."'
	@echo 'Without RUN they train nothing.'

.venv/.base: pyproject.toml
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install -q -e .
	@$(PYTHON) -m localformer.cli.tables status --runs=.venv/runs >/dev/null # composes their settings once
	@touch $@

.venv/.seg: .venv/.base
	.venv/bin/python -m pip install -q -e '.[seg]'
	@touch $@

.venv/.full: .venv/.base
	.venv/bin/python -m pip install -q -e '.[seg,dev]'
	@touch .venv/.seg $@

install: $(BASE) ## create .venv

demo: $(BASE) ## train a ViT and a Localformer on digits, and compare them
	@$(PYTHON) scripts/demo.py --runs=$(call quoted,RUNS)

table1: ## DeGrid: how much of the grid each curve keeps
table2: ## dilation
table3: ## scale robustness, by DTW
table4: ## ViT against Localformer
table5: ## semantic segmentation
table6: ## resolution extrapolation
table7: ## the order and the aggregator, one at a time
table8: ## Mixer, FPN-MLP and Swin
tables: ## all tables
status: ## the tables' runs: done, running, failed or missing
table5 tables: $(SEG)
$(addprefix table,1 2 3 4 5 6 7 8) tables status: $(BASE)
	@$(TABLES) $@

test: $(FULL) ## run the tests
	$(PYTHON) -m pytest

lint: $(FULL) ## run ruff and mypy
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
