#!/bin/sh
# Runs the tests of imports on real dma-bufs, of udmabuf and of the system heap. Where this machine
# lacks either, it runs them under qemu. Usage: test_dma_bufs.sh [PYTEST ARGUMENTS]
set -eu
cd "$(dirname "$0")/.."

# The stand-in driver imports them as Arm's and Khronos's extensions do; PoCL alone cannot.
run_tests() {
    inside=tests/opencl/standin/inside
    CI=true python -m tests.opencl.standin strict -q -p no:cacheprovider \
        -k 'frames or dma_buf or protected' tests/runtime/test_frames.py $inside/check_frames.py \
        $inside/check_imports.py $inside/check_pools.py $inside/check_regions.py \
        $inside/check_runtime.py "$@"
}

if [ ! -w /dev/udmabuf ] || [ ! -r /dev/dma_heap/system ]; then
    [ -z "${IN_QEMU:-}" ] || { echo "The guest's kernel has no dma-bufs." >&2 && exit 1; }
    # Compiling Python is slow under emulation, so this leaves the bytecode for the guest.
    export PYTHONPYCACHEPREFIX="$PWD/build/bytecode" PYTHONDONTWRITEBYTECODE=
    echo "== memfd"
    run_tests "$@"
    exec tools/in_qemu.sh tools/test_dma_bufs.sh "$@"
fi
for exporter in udmabuf heap; do
    echo "== $exporter"
    export DMA_BUF_EXPORTER=$exporter
    run_tests "$@"
done
