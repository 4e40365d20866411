name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [.github/workflows/wheels.yml, MANIFEST.in, pyproject.toml, setup.py]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  # Wheels are built from the source distribution, so a file that it lacks fails the build.
  wheels:
    needs: sdist
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    permissions: {}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: sdist
      - run: pipx run --spec 'cibuildwheel==4.*' cibuildwheel ./*.tar.gz --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ runner.arch }}
          path: wheelhouse/*.whl
          if-no-files-found: error
