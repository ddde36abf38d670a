# Each target sets up what it needs in .venv. TORCH is pinned for development only.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
JOBS ?= auto
# A machine with no NVIDIA GPU could not run the CUDA kernels, which take minutes to compile.
FASTCLIP_CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 || echo 0)

BIN := $(VENV)/bin
# Apart from the other packages, because torch pins its own versions of NVIDIA's.
TOOLKIT := $(VENV)/cuda-toolkit
export PATH := $(abspath $(BIN)):$(PATH)
export PYTHONPATH := $(CURDIR):$(abspath $(TOOLKIT))
# Byte-compiling all of torch would take longer than the demo's build.
PIP := PYTHONPATH= $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# Idle threads must sleep, since each test process has its own pool.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(JOBS) --dist worksteal
NATIVE = $(shell find bench csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# Installs NVIDIA's compiler if a build under FASTCLIP_CUDA=$(1) would need it.
fetch_nvcc = set -f; needed=$$(FASTCLIP_CUDA=$(1) $(BIN)/python -m scripts.build_system.cuda) && \
	{ test -z "$$needed" || $(PIP) --target $(TOOLKIT) $$needed; }

.PHONY: build demo test test-slow toolkit bench lint format clean

# Compiles the native module in place. Only what changed is rebuilt.
build: $(VENV)/has-build
	@$(call fetch_nvcc,$(FASTCLIP_CUDA))
	FASTCLIP_CUDA=$(FASTCLIP_CUDA) $(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/python examples/demo.py

test: build $(VENV)/has-bytecode
	$(PYTEST) $(ARGS)

# The long sweeps, the emulated GPUs, the sanitizers and the Arm kernels.
test-slow: build $(VENV)/has-bytecode toolkit
	$(PYTEST) -m slow -rs $(ARGS)

# The tests compile and emulate the CUDA kernels, which takes a toolkit but no GPU.
toolkit: $(VENV)/has-build
	@$(call fetch_nvcc,1)

bench: build $(VENV)/has-bench
	$(BIN)/python -m bench $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

format: $(VENV)/has-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf build dist fastclip/*.so fastclip/triton_kernels *.egg-info

$(VENV)/torch-$(TORCH):
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1" torch==$(TORCH)
	rm -f $(VENV)/torch-* && touch $@

# Naming torch again keeps any other package from replacing it.
$(VENV)/has-%: $(VENV)/torch-$(TORCH) pyproject.toml
	$(PIP) --group $* torch==$(TORCH)
	touch $@

# Or a warning about another package's syntax would fail the first test to import it. Some packages
# hold files for other versions of Python, which do not compile.
$(VENV)/has-bytecode: $(VENV)/has-test
	$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@
