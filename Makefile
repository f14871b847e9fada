# `make demo` and `make test` need only Python 3.11 or later, make and git.
PYTHON ?= python3
# The tests start hundreds of processes, and each would compile the project afresh.
unexport PYTHONDONTWRITEBYTECODE
VENV := .venv
PY := $(VENV)/bin/python
# A GPU machine may be able to install nothing, so its own Python serves if there is no $(VENV).
GPU_PY := PYTHONPATH=agent:core:runtime$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(PY)),$(PYTHON))
PIP := $(PY) -m pip install --quiet --quiet --disable-pip-version-check

.PHONY: demo conda machine test test-units test-integration test-long test-oldest test-newest test-older-kubernetes test-gpu gpus setup programs images check lab-up lab-down bench generate dist

demo:
	@$(MAKE) --no-print-directory --silent --jobs=2 conda machine
	@$(PY) -m lab.demo

conda: $(VENV)/lab.done
	@$(PY) -m lab conda

machine: | $(PY)
	@$(PY) -m lab.machine

# Tests of public data sets skip unless PACELINE_DATA names the folder that holds them.
test: $(VENV)/lab.done
	@$(MAKE) --no-print-directory --jobs=2 test-integration test-units
	$(PY) -m pytest tests/e2e

# With the sharded models and the real trainers, the two halves take about as long.
INTEGRATION := tests/integration tests/sharded tests/trainers tests/unmodified

test-units: check setup
	$(PY) -m pytest $(addprefix --ignore=,tests/e2e $(INTEGRATION))

# After the images only so that two processors are kept busy, and no more.
test-integration: images setup
	$(PY) -m pytest $(INTEGRATION)

# Every fault, and every unmodified script under every launcher.
test-long: setup test-oldest test-newest test-older-kubernetes
	$(PY) -m pytest -m long

# The runtime installed alone, beside the oldest torch and trainers that it supports, or the newest.
test-oldest test-newest: test-%: | $(PY)
	@$(PYTHON) -m venv build/$*
	build/$*/bin/pip install --quiet --upgrade --requirement requirements/$*.txt ./runtime
	build/$*/bin/python -m pytest tests/runtime tests/lending tests/sharded tests/trainers

test-older-kubernetes: export LAB_KUBERNETES = 1.33
test-older-kubernetes: $(VENV)/dev.done
	@$(PY) -m lab setup
	$(PY) -m pytest tests/integration --ignore=tests/integration/test_dra.py

test-gpu: gpus
	$(GPU_PY) -m pytest -m gpu --verbose --durations=10 tests/devices

gpus:
	@$(GPU_PY) -m bench.gpu.machine

setup: $(VENV)/dev.done programs
	@$(PY) -m lab.mpi

programs: $(VENV)/lab.done
	@$(PY) -m lab setup

images: programs
	@$(PY) -m lab images

check: $(VENV)/dev.done
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# GPUS=simulated gives three of the nodes simulated GPUs.
lab-up: $(VENV)/lab.done $(if $(filter simulated,$(GPUS)),$(VENV)/gpus.done)
	@$(PY) -m lab --gpus='$(GPUS)' up

lab-down: $(VENV)/lab.done
	@$(PY) -m lab down

ifeq ($(NAME),gpu)
bench: gpus
	@$(GPU_PY) -m bench.gpu $(CASES)
else
bench: setup
	@test -f 'bench/$(NAME).py' -o -f 'bench/$(NAME)/__main__.py' || \
		{ echo 'usage: make bench NAME=x, where bench/x.py is a benchmark' >&2; exit 2; }
	@$(PY) -m 'bench.$(NAME)'
endif

generate: $(VENV)/dev.done
	$(PY) -m paceline_core.api.crd trainingjobs > crds/trainingjobs.yaml
	$(PY) -m paceline_core.api.crd teamquotas > crds/teamquotas.yaml
	cp crds/trainingjobs.yaml charts/paceline/templates/crd.yaml
	cp crds/teamquotas.yaml charts/paceline/templates/crd-teams.yaml
	$(PY) -m paceline_core.api.reference > docs/reference.md
	$(PY) -m dashboards

dist: $(VENV)/dev.done programs
	$(PY) -m build --outdir dist
	build/lab/bin/helm package charts/paceline --destination dist

$(PY):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one with make PYTHON=...")'
	@$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

$(VENV)/lab.done: pyproject.toml requirements/lab.txt | $(PY)
	@echo 'Installing Paceline and its Python packages into $(VENV).'
	@$(PIP) --no-compile --editable . --requirement requirements/lab.txt
	@touch $@

$(VENV)/gpus.done: $(VENV)/lab.done requirements/gpus.txt
	@echo 'Installing gRPC into $(VENV), for the simulated GPUs.'
	@$(PIP) --requirement requirements/gpus.txt
	@touch $@

$(VENV)/train.done: $(VENV)/lab.done requirements/train.txt
	@echo 'Installing PyTorch and scikit-learn into $(VENV).'
	@$(PIP) --requirement requirements/train.txt
	@$(PY) -m compileall -qq $(VENV)/lib || true # The demo needs few of them compiled, and cannot wait.
	@touch $@

$(VENV)/dev.done: $(VENV)/train.done requirements/dev.txt requirements/gpus.txt
	@echo 'Installing the checkers and test packages into $(VENV).'
	@$(PIP) --requirement requirements/dev.txt
	@touch $@
