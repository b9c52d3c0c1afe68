# `make demo` and `make test` set up their own virtual environments.
PYTHON ?= python3
VENV ?= .venv
# A requirement such as torch==2.13.0, for a VENV of its own.
TORCH ?= torch
ARGS ?=
ON_DEVICE_THREAD = tests/flops tests/adapters/hooks/test_attach.py tests/safety/test_blocks.py tests/safety/test_random_loops.py \
	tests/explain/test_module_work.py tests/explain/test_module_times.py tests/explain/test_sampling.py \
	tests/adapters/hooks/test_rollouts.py tests/core/rollouts/test_rollout.py tests/core/test_dropped_updates.py \
	tests/safety/test_tensor_subclasses.py tests/core/test_batch_values.py tests/core/rollouts/test_repeats.py \
	--ignore tests/flops/tracing --ignore tests/flops/counting/test_distributed.py
# The oldest releases that pyproject.toml accepts, and a PEFT of their time.
FLOORS = lightning==2.4.0 pytorch-lightning==2.4.0 transformers==4.51.0 accelerate==1.6.0 peft==0.15.2
FLOORS_VENV ?= .venv-floors
ON_FLOORS = tests/test_lightning.py tests/test_huggingface.py tests/adapters/test_predict.py \
	tests/core/rollouts/test_generate.py tests/script/test_run.py::test_each_framework_is_metered_once \
	-k "not around_a_whole_generation"  # which dynamo takes a minute over there

.PHONY: demo test test-device-thread test-floors lint benchmark gpu-check

demo: $(VENV)/.base
	$(VENV)/bin/mfu-meter demo $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

# The tests of counting, of modules and of `attach` again, with backward on a thread of its own, as on a GPU.
test-device-thread: $(VENV)/.dev
	$(MAKE) test ARGS="--device-thread $(ON_DEVICE_THREAD) $(ARGS)"

# The tests of both callbacks and of generate(), on the oldest Lightning and transformers.
# Their install compiles no module, so Python must keep those that it compiles.
test-floors: export PYTHONDONTWRITEBYTECODE =
test-floors: $(FLOORS_VENV)/.floors
	$(FLOORS_VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ON_FLOORS) $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

benchmark: $(VENV)/.dev
	for script in step_cost step_profile generation whole_run memory scrape gateway accuracy; do $(VENV)/bin/python -m benchmarks.$$script || exit 1; done

# Installs nothing: $(PYTHON) must have the dependencies. See docs/gpu-check.md.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install "$(TORCH)" --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install "$(TORCH)" --editable ".[dev]"
	touch $@ $(VENV)/.base

$(FLOORS_VENV)/.floors: pyproject.toml Makefile
	$(PYTHON) -m venv $(FLOORS_VENV)
	$(FLOORS_VENV)/bin/python -m pip install --no-compile "$(TORCH)" $(FLOORS) pytest pytest-timeout pytest-xdist \
		--editable ".[lightning,huggingface]"
	touch $@
