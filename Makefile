# `make help` lists the targets. Each creates .venv as needed. To use another environment, add PYTHON=python.

PYTHON ?= .venv/bin/python
RUNS ?= runs

OWN := $(filter .venv/bin/python,$(PYTHON))
BASE := $(if $(OWN),.venv/.base)
FULL := $(if $(OWN),.venv/.full)

# A variable's text as one shell word. Neither make nor the shell expands anything in it.
quoted = '$(subst ','\'',$(value $1))'
unexport RUNS

.DEFAULT_GOAL := help
.PHONY: help install demo test lint

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z].*## / {printf "  %-22s %s\n", $$1, $$2}' Makefile

.venv/.base: pyproject.toml
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install -q -e .
	@touch $@

.venv/.full: pyproject.toml
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install -q -e '.[dev]'
	@touch .venv/.base $@

install: $(BASE) ## create .venv

demo: $(BASE) ## train a ViT and a Localformer on digits, and compare them
	@$(PYTHON) scripts/demo.py --runs=$(call quoted,RUNS)

test: $(FULL) ## run the tests
	$(PYTHON) -m pytest

lint: $(FULL) ## run ruff and mypy
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
