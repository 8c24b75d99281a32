# Each target sets up what it needs in $(VENV), once.
#
#   make demo                         train a small transformer eagerly and compiled
#   make test ARGS="-k softmax"       ARGS goes to the program that the target runs
#   make bench ARGS="--help"          docs/development.md lists every target
#   make avx2-check                   a slice of the tests, built for AVX2; ARGS=tests/test_fusion.py names others
#   make neon-check                   the same under QEMU; apt install gcc-aarch64-linux-gnu qemu-user
#   make gpu-check PYTHON=python      on a GPU, in that Python's own environment
#   make test TORCH=torch==2.14.1     another torch than the CPU build; it stays until you name the next

PYTHON ?= python3
VENV ?= .venv
TORCH ?=
ARGS ?=
MATRIX ?= python3.11:torch==2.13.0:clang python3.12:torch==2.11.0:gcc python3.13:torch:gcc
ZOO_TORCH ?= torch==2.14.1
NEON_CC ?= aarch64-linux-gnu-gcc

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
# The workers share the cores, so their idle threads must not spin.
PYTEST := PATH="$$PATH:$(abspath $(BIN))" OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4
DEFAULT_TORCH := torch==2.13.0
CPU_INDEX := https://download.pytorch.org/whl/cpu
SLICE := tests/native/test_native_sample.py tests/test_rng.py::test_positions_in_a_block
PRELUDE_TESTS := tests/native/test_native_basics.py tests/native/test_native_math.py

.PHONY: demo programs test slow-test long-test matrix install-check asan-check opinfo fuzz bench zoo many-cores memory-bench avx2-check neon-check cuda-check dry-run gpu-check lint

demo: $(VENV)/.package
	$(BIN)/foregrad demo $(ARGS)

# Redis, a browser and a C++ compiler, where the machine has none.
programs: $(VENV)/.dev
	@$(BIN)/python tests/get_programs.py

test: programs
	@$(BIN)/python -m compileall -q src  # for the many processes that tests start
	$(PYTEST) --dist loadfile -m 'not slow and not long' $(ARGS)

slow-test: programs
	$(PYTEST) --dist loadfile -m 'slow and not long' $(ARGS)

long-test: programs
	$(PYTEST) -m long $(ARGS)

# Each Python, each torch and each compiler is in it. Every entry runs, even after one has failed.
matrix:
	@failed=; for entry in $(MATRIX); do \
	    set -- $$(echo $$entry | tr : ' '); python=$$1 torch=$$2 cc=$$3; venv=.venv-$$python-$$(echo $$torch | tr -d =); \
	    if [ $$torch = $(DEFAULT_TORCH) ]; then torch=; fi; \
	    CC=$$cc CXX=$$(echo $$cc | sed 's/gcc/g++/; s/clang/clang++/') $(MAKE) --keep-going test slow-test PYTHON=$$python VENV=$$venv TORCH=$$torch \
	    || failed="$$failed $$entry"; \
	done; test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

# From a wheel and from a git URL, each into a new environment outside the checkout. It tests the last commit.
install-check:
	@set -e; checkout=$$PWD; cd $$(mktemp -d); trap 'rm -r $$PWD' EXIT; git clone --quiet $$checkout clone; \
	$(MAKE) --no-print-directory --file clone/Makefile VENV=env env/.torch; \
	env/bin/pip wheel --quiet --no-deps ./clone; mv clone/examples .; rm -rf clone; \
	env/bin/pip install --quiet accelerate lightning peft stable-baselines3; \
	for source in foregrad-*.whl git+file://$$checkout; do \
	    env/bin/pip install --quiet $$source; env/bin/foregrad doctor; env/bin/foregrad demo --steps 20; \
	    env/bin/python -c 'import foregrad, torch; foregrad.explain(torch.sin, torch.ones(3))'; \
	    for trainer in accelerate.py lightning.py stable_baselines.py 'peft.py --steps 4'; do \
	        env/bin/python examples/trainers/with_$$trainer; \
	    done; \
	    env/bin/pip uninstall --quiet --yes foregrad; \
	done

# Under a budget no temporary shares a block with another, so each has guards of its own.
asan-check: $(VENV)/.dev
	CC='gcc -fsanitize=address' ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	$(PYTEST) --capture=sys $(or $(ARGS),tests/test_properties.py tests/test_budget.py tests/test_tiled_fusion.py -k 'properties or programs')

opinfo: $(VENV)/.dev
	FOREGRAD_TEST_FULL=1 $(PYTEST) tests/test_opinfo.py tests/test_layouts.py tests/test_modules.py $(ARGS)

fuzz: $(VENV)/.dev
	FOREGRAD_TEST_FULL=1 $(PYTEST) --dist worksteal tests/test_properties.py tests/test_state_properties.py tests/test_direct_convolutions.py $(ARGS)

bench: $(VENV)/.dev
	@$(BIN)/python -c 'import jax' 2>/dev/null || $(PIP) install --editable '.[bench]'
	$(BIN)/python benchmarks/bench.py $(ARGS)

# torchvision's operators load only beside the torch that they were built for, so it has an environment of its own.
zoo:
	@$(MAKE) --no-print-directory .venv-zoo/.package VENV=.venv-zoo TORCH='$(ZOO_TORCH)'
	@.venv-zoo/bin/python -c 'import timm' 2>/dev/null || .venv-zoo/bin/pip install --editable '.[zoo]' '$(ZOO_TORCH)'
	OMP_WAIT_POLICY=passive .venv-zoo/bin/python benchmarks/run_zoo.py $(ARGS)

many-cores: $(VENV)/.dev
	$(BIN)/python benchmarks/many_cores.py $(ARGS)

memory-bench: $(VENV)/.dev
	$(BIN)/python benchmarks/memory.py $(ARGS)

avx2-check: $(VENV)/.dev
	ATEN_CPU_CAPABILITY=avx2 $(PYTEST) $(or $(ARGS),$(SLICE))

neon-check: $(VENV)/.dev
	CC='$(NEON_CC)' FOREGRAD_TEST_FULL=1 $(BIN)/python -m pytest -p native.on_neon $(or $(ARGS),$(PRELUDE_TESTS) $(SLICE))

cuda-check: programs
	FOREGRAD_TEST_FULL=1 $(PYTEST) tests/cuda --cuda-report $(ARGS)
	$(MAKE) dry-run VENV=.venv-torch2.11.0 TORCH=torch==2.11.0 ARGS=

# It needs a CUDA build of torch, as those on PyPI are.
dry-run: $(VENV)/.dev
	$(BIN)/python tests/cuda/dry_run.py $(ARGS)

# It installs nothing, so $(PYTHON) must have a CUDA build of torch and transformers. It tests more with pytest.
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
