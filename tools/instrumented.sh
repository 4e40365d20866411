#!/bin/sh
# Builds an instrumented copy of the project in build/KIND, and runs the tests there.
# Usage: instrumented.sh sanitize|coverage PYTHON [PYTEST ARGUMENTS]
set -eu
kind=$1 python=$2
shift 2
copy=$PWD/build/$kind
sources="armalloc bench docs examples tests tools Makefile *.md LICENSE pyproject.toml setup.py"
mkdir -p "$copy"
(cd "$copy" && rm -rf $sources)
# tar keeps the files' times, so a second run builds only what changed.
tar -c --exclude='*.so' --exclude=__pycache__ $sources | tar -x -C "$copy"
cd "$copy"
export PYTHONPATH="$copy"

if [ "$kind" = sanitize ]; then
    flags="-O1 -g1 -fno-wrapv -fno-omit-frame-pointer -fsanitize=address,undefined"
    flags="$flags -fno-sanitize-recover=all"
    # GCC 14 and later refuse these by default.
    strict="-Werror=incompatible-pointer-types -Werror=int-conversion -Werror=implicit"
    CFLAGS="$flags $strict" CXXFLAGS=$flags LDFLAGS=$flags "$python" setup.py -q build_ext --inplace
    # The interpreter and the drivers keep memory at exit, so the tests count leaks themselves.
    export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:alloc_dealloc_mismatch=0
    export UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc
    LD_PRELOAD="$(cc -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
        "$python" -m pytest --capture=sys -n auto --maxprocesses 4 "$@"
else
    ARMALLOC_COVERAGE=1 CFLAGS=-O0 CXXFLAGS=-O0 "$python" setup.py -q build_ext --inplace
    # The tracer runs Python code under the drop-in pools' locks, where threads could deadlock.
    # It also swallows a Ctrl-C that strikes inside it.
    safe='not (dropin and (thread or soak) or ctrl_c or interrupt or layer_lock_end)'
    "$python" -m coverage run -m pytest -k "$safe" "$@" || status=$?
    "$python" -m coverage report
    exit "${status:-0}"
fi
