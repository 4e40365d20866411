#!/bin/sh
# Installs what the build needs, if it is missing and apt may be used. Usage: ensure_toolchain.sh PYTHON
. "$(dirname "$0")/apt.sh"

complete() {
    command -v c++ >/dev/null && "$1" -c '
import ensurepip, os, sysconfig
assert os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))' 2>/dev/null
}

complete "$1" && exit 0
apt_install g++ python3-dev python3-venv && complete "$1" && exit 0
echo "The build needs a C++ compiler and Python's headers: \`sudo apt install g++ python3-dev python3-venv\`." >&2
exit 1
