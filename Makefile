# Each target sets up what it needs in .venv. TORCH is pinned for development only.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
JOBS ?= auto

export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)
PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
NATIVE = $(shell find bench csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test test-slow bench lint format clean

# Compiles the native module in place. Only what changed is rebuilt.
build: $(VENV)/has-build
	$(VENV)/bin/python setup.py --quiet build_ext --inplace

demo: build
	$(VENV)/bin/python examples/demo.py

# Idle threads must sleep, since each test process has its own pool.
test: build $(VENV)/has-test
	OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

# A tensor above 2^31 elements, the compiled CUDA for sm_80, and the Arm kernels under qemu.
test-slow: build $(VENV)/has-test
	$(VENV)/bin/python -m pytest -m slow -rs $(ARGS)

bench: build $(VENV)/has-bench
	$(VENV)/bin/python -m bench $(ARGS)

lint: $(VENV)/has-lint
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(NATIVE)
	mypy

format: $(VENV)/has-lint
	ruff format .
	clang-format -i $(NATIVE)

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
