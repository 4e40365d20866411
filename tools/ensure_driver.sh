#!/bin/sh
# Installs Debian's PoCL where no OpenCL device works and apt may be used. Usage: ensure_driver.sh PYTHON
. "$(dirname "$0")/apt.sh"

works() {
    "$1" -c 'import pyopencl as cl; cl.create_some_context(interactive=False)' 2>/dev/null
}

# The tests' stand-in driver is built against these.
[ -e /usr/include/CL/cl_layer.h ] || apt_install opencl-headers
works "$1" && exit 0
apt_install pocl-opencl-icd && works "$1" && exit 0
echo "No OpenCL device works; on Debian, \`sudo apt install pocl-opencl-icd\` gives a driver." >&2
[ "$CI" != true ]
