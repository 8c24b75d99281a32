# Each target sets up what it needs in $(VENV), once.
#
#   make demo                         train a small transformer eagerly and compiled
#   make test ARGS="-k softmax"       ARGS goes to the program that the target runs
#   make bench ARGS="--help"
#   make avx2-check                   a slice of the tests, built for AVX2; ARGS=tests/test_fusion.py names others
#   make neon-check                   the same under QEMU; apt install gcc-aarch64-linux-gnu qemu-user
#   make gpu-check PYTHON=python      on a GPU, in that Python's own environment
#   make test TORCH=torch==2.14.1     another torch than the CPU build; it stays until you name the next

PYTHON ?= python3
VENV ?= .venv
TORCH ?=
ARGS ?=
NEON_CC ?= aarch64-linux-gnu-gcc

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4
DEFAULT_TORCH := torch==2.13.0
CPU_INDEX := https://download.pytorch.org/whl/cpu
SLICE := tests/native/test_native_sample.py tests/test_draws.py::test_positions_in_a_block
PRELUDE_TESTS := tests/native/test_native_basics.py tests/native/test_native_math.py

.PHONY: demo test opinfo fuzz bench avx2-check neon-check cuda-check gpu-check lint

demo: $(VENV)/.package
	$(BIN)/foregrad demo $(ARGS)

test: $(VENV)/.dev
	@command -v redis-server >/dev/null || echo "The shared cache's tests will fail until you install redis-server (apt install redis-server, or brew install redis)."
	$(PYTEST) $(ARGS)

opinfo: $(VENV)/.dev
	FOREGRAD_TEST_FULL=1 $(PYTEST) tests/test_opinfo.py $(ARGS)

fuzz: $(VENV)/.dev
	FOREGRAD_TEST_FULL=1 $(PYTEST) tests/test_properties.py $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/bench.py $(ARGS)

avx2-check: $(VENV)/.dev
	ATEN_CPU_CAPABILITY=avx2 $(PYTEST) $(or $(ARGS),$(SLICE))

neon-check: $(VENV)/.dev
	CC='$(NEON_CC)' FOREGRAD_TEST_FULL=1 $(BIN)/python -m pytest -p native.on_neon $(or $(ARGS),$(PRELUDE_TESTS) $(SLICE))

cuda-check: $(VENV)/.dev
	FOREGRAD_TEST_FULL=1 $(PYTEST) tests/cuda --cuda-report $(ARGS)

# It installs nothing, so $(PYTHON) must have a CUDA build of torch and the packages of the extra "dev".
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("foregrad needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# The stamp holds the requirement that it was made for, so naming another one installs again.
ifneq ($(TORCH),)
ifneq ($(TORCH),$(shell cat $(VENV)/.torch 2>/dev/null))
.PHONY: $(VENV)/.torch
endif
endif

# torch goes in first: on Linux, the package's own requirement would fetch PyPI's CUDA build of several GB.
# Its dependencies come with the package, from pip's usual index.
$(VENV)/.torch: | $(BIN)/pip
ifneq ($(TORCH),)
	$(PIP) install '$(TORCH)'
else ifeq ($(shell uname -s),Darwin)
	$(PIP) install --no-deps '$(DEFAULT_TORCH)'
else
	@if $(PIP) install --dry-run --no-deps '$(DEFAULT_TORCH)+cpu' >/dev/null 2>&1; \
	then $(PIP) install --no-deps '$(DEFAULT_TORCH)+cpu'; \
	else $(PIP) install --no-deps '$(DEFAULT_TORCH)+cpu' --index-url $(CPU_INDEX); \
	fi
endif
	@echo '$(TORCH)' > $@

$(VENV)/.package: pyproject.toml $(VENV)/.torch
	$(PIP) install --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	$(PIP) install --editable '.[dev]'
	@touch $@ $(VENV)/.package
