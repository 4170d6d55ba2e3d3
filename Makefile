PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
export DVC_NO_ANALYTICS := 1

.PHONY: defaults setup repro studies test test-cluster lint bench

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --constraint constraints.txt --editable ".[backbones,cluster,export,dev]"
	touch $@

# The checkout is a project too, and its params.yaml is written from the package's defaults.
defaults:
	cp src/infocensor/templates/params.yaml params.yaml

repro: setup
	$(VENV)/bin/dvc repro

studies: setup
	$(VENV)/bin/infocensor studies
	$(VENV)/bin/dvc repro

test: setup
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not cluster"

test-cluster: setup
	$(VENV)/bin/pytest -m cluster

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

bench: setup
	$(VENV)/bin/dvc repro preprocess@health
	$(VENV)/bin/python -m benchmarks.bench
