PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?= env=cartpole gamma=0.98

.DEFAULT_GOAL := help
.PHONY: help run test lint bench race board gpu

help: ## List these targets
	@awk -F':.*## ' '/^[a-z]+:.*## / {printf "  make %-7s %s\n", $$1, $$2}' Makefile

run: $(VENV)/.installed ## Install, then train. Other settings: make run ARGS="num_seeds=8"
	$(BIN)/pgrun $(ARGS)

test: .venv-dev/.installed ## Install the test tools, then run the tests
	.venv-dev/bin/python -m compileall -q pgrun hydra_plugins  # or each command that a test starts may do it
	.venv-dev/bin/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv-dev/.installed ## Check style and types
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

bench: $(VENV)/.box2d .venv-peers/.installed .venv-ppo/.installed .venv-release/pgrun ## Time pgrun beside its peers (about 40 minutes)
	$(BIN)/python benchmarks/speed.py $(ROWS)

race: $(VENV)/.mujoco .venv-peers/.installed ## Time to a score, beside PPO and TRPO (about 40 minutes)
	$(BIN)/python benchmarks/race.py --peers $(ROWS)

board: $(VENV)/.installed ## Open the curves in TensorBoard
	$(BIN)/tensorboard --logdir outputs

gpu: .venv-dev/.installed .venv-peers/.installed ## On an NVIDIA card: the GPU tests and benchmark
	.venv-peers/bin/pip install 'jax[cuda13]'
	.venv-dev/bin/python -c 'import torch; assert torch.cuda.is_available(), "torch finds no GPU"'
	.venv-dev/bin/pytest -m gpu
	.venv-dev/bin/python benchmarks/speed.py gpu

# Separate environments: Hydra imports every installed plugin at start-up, so the test tools would
# slow each run, and the peers have pins of their own.
define install
	@test -x $(@D)/bin/pip || $(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit(\
	"pgrun needs Python 3.14 or later, and $(PYTHON) is %d.%d. Name another: make $(MAKECMDGOALS) PYTHON=python3.14" % sys.version_info[:2])'
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt $(1)
	touch $@
endef

$(VENV)/.installed: pyproject.toml constraints.txt
	$(call install,--editable .)

# Box2D has no wheel for this Python. It is built with SWIG, which must be on the PATH.
define build_box2d
	$(@D)/bin/pip install --quiet swig setuptools
	PATH="$(abspath $(@D)/bin):$$PATH" $(@D)/bin/pip install --quiet --no-build-isolation box2d-py
endef

$(VENV)/.box2d: $(VENV)/.installed
	$(build_box2d)
	$(call install,--editable '.[box2d]')

$(VENV)/.mujoco: $(VENV)/.box2d
	$(call install,--editable '.[mujoco]')

.venv-dev/.installed: pyproject.toml constraints.txt
	$(call install,--no-compile --editable '.[dev]')
	-$(@D)/bin/python -m compileall -qq -j0 -x '/tests?/' $(@D)/lib  # as pip would, but on every core

.venv-peers/.installed: benchmarks/peers/requirements.txt constraints.txt
	$(call install,--requirement $<)
	$(build_box2d)

.venv-ppo/.installed: benchmarks/peers/requirements-ppo.txt constraints.txt
	$(call install,--requirement $<)

# Version 0.2.0, from this repository's history.
.venv-release/pgrun: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --target $(@D) git+file://$(CURDIR)@90c335c
