# `make demo` and `make test` set up their own virtual environments.
PYTHON ?= python3
VENV ?= .venv
# A requirement such as torch==2.13.0, for a VENV of its own.
TORCH ?= torch
ARGS ?=
# One more worker than there are cores, since some tests only wait.
WORKERS ?= $(shell $(PYTHON) -c "import os; print(min(os.cpu_count() + 1, 4))")
ON_CARD = -m tests.card --if-possible
PYTEST = -m pytest --numprocesses $(WORKERS) --dist worksteal
# Python compiles the few modules that it imports far sooner than pip would compile them all.
INSTALL = -m pip install --no-compile
export PYTHONDONTWRITEBYTECODE =
ON_DEVICE_THREAD = tests/flops tests/adapters/hooks/test_attach.py tests/safety/test_blocks.py tests/safety/test_random_loops.py \
	tests/explain/test_module_work.py tests/explain/test_module_times.py tests/explain/test_sampling.py \
	tests/adapters/hooks/test_rollouts.py tests/core/rollouts/test_rollout.py tests/core/test_dropped_updates.py \
	tests/safety/test_tensor_subclasses.py tests/core/test_batch_values.py \
	--ignore tests/flops/tracing --ignore tests/flops/counting/test_distributed.py
# The oldest releases that pyproject.toml accepts, and a PEFT of their time.
FLOORS = lightning==2.4.0 pytorch-lightning==2.4.0 transformers==4.51.0 accelerate==1.6.0 peft==0.15.2
FLOORS_VENV ?= .venv-floors
ON_FLOORS = tests/test_lightning.py tests/test_huggingface.py tests/adapters/test_predict.py \
	tests/core/rollouts/test_generate.py tests/script/test_run.py::test_each_framework_is_metered_once \
	-k "not around_a_whole_generation"  # which dynamo takes a minute over there

.PHONY: demo test test-slow test-all test-device-thread test-floors lint benchmark gpu-check gpu-wheels

demo: $(VENV)/.base
	$(VENV)/bin/mfu-meter demo $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/python $(ON_CARD) $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.loops
	$(VENV)/bin/python $(ON_CARD) $(PYTEST) -m slow $(ARGS)

test-all: $(VENV)/.loops
	$(VENV)/bin/python $(ON_CARD) $(PYTEST) $(ARGS)

# The tests of counting, of modules and of `attach` again, with real values and backward on a thread of its own.
test-device-thread: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST) --device-thread -m "not slow" $(ON_DEVICE_THREAD) $(ARGS)

# The tests of both callbacks and of generate(), on the oldest Lightning and transformers.
test-floors: $(FLOORS_VENV)/.floors
	$(FLOORS_VENV)/bin/python $(PYTEST) $(ON_FLOORS) $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

benchmark: $(VENV)/.dev
	for script in step_cost step_profile counting generation whole_run memory scrape gateway accuracy stragglers many_ranks advice; do $(VENV)/bin/python -m benchmarks.$$script || exit 1; done

# Installs nothing: $(PYTHON) must have the dependencies. See docs/internals/gpu-check.md.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip wheel --no-deps --wheel-dir wheels --requirement benchmarks/gpu_check/wheels.txt

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python $(INSTALL) "$(TORCH)" --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python $(INSTALL) "$(TORCH)" --editable ".[dev]"
	touch $@ $(VENV)/.base

$(VENV)/.loops: $(VENV)/.dev
	$(VENV)/bin/python $(INSTALL) "$(TORCH)" --editable ".[loops]"
	touch $@

$(FLOORS_VENV)/.floors: pyproject.toml Makefile
	$(PYTHON) -m venv $(FLOORS_VENV)
	$(FLOORS_VENV)/bin/python $(INSTALL) "$(TORCH)" $(FLOORS) pytest pytest-timeout pytest-xdist \
		--editable ".[lightning,huggingface]"
	touch $@
