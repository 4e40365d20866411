#!/bin/sh
# Runs the tests that use OpenCL, and the demo, on each driver named. With --short, only the tests
# in which drivers differ most. Usage: test_drivers.sh [--short] DRIVER...
cd "$(dirname "$0")/.." || exit
tests="tests/opencl tests/planned tests/runtime tests/dropin tests/memory tests/numpy
    tests/cli/test_demo.py tests/cli/test_devices.py tests/test_docs.py tests/test_examples.py"
if [ "$1" = --short ]; then
    tests="tests/opencl/test_release.py tests/opencl/test_quirks.py tests/opencl/test_memory.py
        tests/opencl/dropin/test_races.py"
    shift
fi

failed=
for driver; do
    echo "== $driver"
    # The stand-in has the same tests on any machine. CI=true makes a missing device a failure.
    CI=true tools/with_driver.sh "$driver" python -m pytest -q -n auto --maxprocesses 4 \
        --ignore tests/opencl/standin $tests $ARGS &&
        tools/with_driver.sh "$driver" python -m armalloc demo --output "build/demo-$driver.png" ||
        failed="$failed $driver"
done
[ -z "$failed" ] || { echo "Failed on:$failed" >&2 && exit 1; }
