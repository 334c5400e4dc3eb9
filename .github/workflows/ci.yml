name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: make test-wheel
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.arch }}
          path: dist/
          if-no-files-found: error

  macos:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build the library, the command and the package
        run: python -m pip install --verbose . numpy
      - run: moefuse check qwen3-30b --tokens 8
      - name: Compile the shaders with Apple's compiler
        run: python tests/metal/compile_shaders.py xcrun -sdk macosx metal -c -o /dev/null
