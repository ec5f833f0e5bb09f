# Builds and tests the wheels, as pyproject.toml describes, and keeps them as the run's artifacts.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.python }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        python: [cp310, cp311, cp312, cp313, cp314]
    steps:
      - uses: actions/checkout@v5
      - run: pipx run 'cibuildwheel==4.4.*'
        env:
          CIBW_BUILD: ${{ matrix.python }}-*
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.python }}-${{ matrix.runner }}
          path: wheelhouse/*.whl
