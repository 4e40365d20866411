#!/bin/sh
# Installs the mallocs that the benchmarks compare with, where apt may be used. They skip any other.
. "$(dirname "$0")/apt.sh"

has() {
    PATH=$PATH:/sbin ldconfig -p | grep -q "$1"
}

has libjemalloc.so || apt_install libjemalloc2
has libmimalloc.so || apt_install libmimalloc2.0 || apt_install libmimalloc3
exit 0
