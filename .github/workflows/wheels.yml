# Builds both wheels and the library for C, for x86-64 and aarch64, and tests them on each Python. It publishes nothing.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install 'cibuildwheel>=3,<4'
      - run: cibuildwheel --output-dir dist wheels/runtime
      - run: cibuildwheel --output-dir dist .
      - run: unzip -j dist/normopt_runtime-*.whl '*/libnormopt.so' '*/normopt.h' -d dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ runner.arch }}
          path: dist
          if-no-files-found: error

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.13", "3.14"]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: ${{ runner.arch }}
          path: dist
      - run: make check-runtime PYTHON=python
      - run: make check-wheel PYTHON=python
