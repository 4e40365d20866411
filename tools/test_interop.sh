#!/bin/sh
# Runs the tests that need other libraries: on the installed NumPy, and then those of DLPack, whose
# rules differ from one release to the next, on each NumPy named. Usage: test_interop.sh VERSION...
set -eu
cd "$(dirname "$0")/.."

tools/quietly.sh python -m pip install --no-compile --group interop
python -m pytest -q tests/runtime/test_foreign_arrays.py tests/cli/test_run*.py tests/test_dask.py
for version; do
    echo "== NumPy $version"
    folder=build/numpy-$version
    [ -d "$folder" ] ||
        tools/quietly.sh python -m pip install --only-binary :all: --target "$folder" "numpy==$version"
    PYTHONPATH=$folder python -m pytest -q tests/runtime/test_foreign_arrays.py
done
