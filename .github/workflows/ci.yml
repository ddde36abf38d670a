name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.16.0"] # The oldest and the newest supported.
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user
      - run: make toolkit test test-slow TORCH=${{ matrix.torch }}

  clang:
    name: clang on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, macos-15] # The second is Arm.
    env:
      CXX: clang++
      FASTCLIP_WERROR: 1
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make demo
      # The empty -m takes the slow tests too.
      - run: make test ARGS="-m '' tests/semantic tests/backends tests/test_native.py"

  all-checks:
    name: .ci/run, with an installed CUDA toolkit and no GPU
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 60
    env:
      FASTCLIP_CUDA: 1
      TORCH_CUDA_ARCH_LIST: "9.0"
    steps:
      - run: apt-get update && apt-get install -y git make python3-dev python3-venv
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory '*' && .ci/run

  wheels:
    name: wheels on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v5
      - uses: pypa/cibuildwheel@v3.2.1 # pyproject.toml has its settings.
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      # This builds a wheel from the sdist too, which proves that the sdist is complete.
      - run: pipx run build
      - uses: actions/upload-artifact@v5
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
