PYTHON ?= python3
# The build of torch on Linux: auto (the one that fits the driver, or the CPU's), cpu, cu126, cu130.
TORCH ?= auto
VENV := .venv
PLAYWRIGHT := playwright==1.66.1
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
export DVC_NO_ANALYTICS := 1

.PHONY: defaults setup repro studies test test-all test-cluster test-kubernetes test-servers test-browser test-gpu test-image drill lint docs docs-refresh bench bench-gpu results

setup: $(VENV)/installed

# An environment that is broken, or of a Python that is too old or not the one you name, is made anew.
VERSION := -c 'import sys; print(sys.version_info[:2] >= (3, 11) and sys.version_info[:2])'
HAVE := $(shell $(VENV)/bin/python $(VERSION) 2>/dev/null)
WANT := $(if $(filter file,$(origin PYTHON)),$(HAVE),$(shell $(PYTHON) $(VERSION)))
ifneq ($(filter-out False,$(HAVE)),$(or $(WANT),none))
.PHONY: $(VENV)/installed
CLEAR := --clear
endif

# uv is several times quicker, but does not read pip's settings, such as a private index.
PIP := $(VENV)/bin/python -m pip install --constraint constraints.txt
UV := $(VENV)/bin/uv pip install --python $(VENV) --constraint constraints.txt
PACKAGE := --editable ".[backbones,cluster,export,dev]"

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("This needs Python 3.11 or newer. Name one: make setup PYTHON=python3.11")'
	$(if $(CLEAR),,test -x $(VENV)/bin/pip || )$(PYTHON) -m venv $(CLEAR) $(VENV)
	$(PIP) uv
ifeq ($(shell uname),Linux)
	$(UV) --torch-backend $(TORCH) --no-deps torch || { test $(TORCH) = auto \
		&& echo "No fitting build of torch could be fetched, so pip takes its usual one." \
		&& $(PIP) --no-deps --no-compile torch; }
endif
	$(UV) --compile-bytecode $(PACKAGE) || $(PIP) $(PACKAGE)
	touch $@

# The checkout is a project too, and its params.yaml is written from the package's defaults.
defaults:
	cp src/infocensor/templates/params.yaml params.yaml

repro: setup
	$(VENV)/bin/dvc repro

studies: setup
	$(VENV)/bin/infocensor studies
	$(VENV)/bin/dvc repro

# Three at a time, since the cluster's tests mostly wait.
PYTEST := $(VENV)/bin/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
# These need programs or hardware that CI lacks, and each has a target of its own.
APART := browser or drill or gpu or image or kubernetes or servers

test: setup
	$(PYTEST) -m "not (slow or $(APART))"

test-all: setup
	$(PYTEST) -m "not ($(APART))"

test-cluster: setup
	$(VENV)/bin/pytest -m cluster

test-kubernetes: setup
	$(VENV)/bin/pytest -m kubernetes --capture no

test-servers: setup
	$(VENV)/bin/pytest -m servers

test-browser: setup
	$(VENV)/bin/python -m pip install $(PLAYWRIGHT)
	$(VENV)/bin/pytest -m browser

test-gpu: setup
	$(VENV)/bin/pytest -m gpu --capture no

# ENGINE names the engine, and BUILD holds further options for it, such as --build-arg BASE=mine.
test-image: setup
	IMAGE_ENGINE="$(ENGINE)" IMAGE_BUILD="$(BUILD)" $(VENV)/bin/pytest -m image --capture no

drill: setup
	$(VENV)/bin/pytest -m drill --capture no

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: setup
	$(VENV)/bin/python -m docs.tools.reference
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "The site is at build/docs/index.html"

# Runs the tutorials, and takes their output and screenshots anew. It needs Chromium.
docs-refresh: setup
	$(VENV)/bin/python -m pip install $(PLAYWRIGHT)
	$(VENV)/bin/python -m docs.tools.examples README.md
	$(VENV)/bin/python -m docs.tools.screenshots

bench: setup
	$(VENV)/bin/dvc repro preprocess@health
	$(VENV)/bin/python -m benchmarks.bench
	$(VENV)/bin/python -m benchmarks.embeddings

bench-gpu: setup
	$(VENV)/bin/python -m benchmarks.gpu

# RUN is the project that holds the finished run.
results: setup
	$(VENV)/bin/python -m benchmarks.results $(RUN)
