#!/bin/sh
# Runs a command with one OpenCL driver of .drivers/ in place of the system's, and installs that
# driver if need be. Usage: with_driver.sh intel|pocl7|rusticl22|rusticl26|zink|basic COMMAND...
set -eu
tools=$(cd "$(dirname "$0")" && pwd)
name=$1
shift
unset PYOPENCL_CTX OCL_ICD_FILENAMES

use() {
    home=${tools%/*}/.drivers/$1
    if [ ! -e "$home/.installed" ]; then
        echo "Installing the driver $1 into .drivers/" >&2
        "$tools/quietly.sh" "$tools/install_driver.sh" "$1"
    fi
    export OCL_ICD_VENDORS="$home/etc/OpenCL/vendors"
}

# Mesa needs its own release's C library, and looks for its files under /usr. So the command gets a
# private view of /usr, with the driver's files laid over the system's.
over_usr() {
    export OCL_ICD_VENDORS="$OCL_ICD_VENDORS/rusticl.icd"
    exec unshare --map-root-user --mount sh -c \
        'mount -t overlay -o "lowerdir=$0/usr:/usr" overlay /usr && exec "$@"' "$home" "$@"
}

case $name in
basic) # the system's PoCL, which then runs commands on the calling thread
    POCL_DEVICES=basic exec "$@"
    ;;
pocl7)
    use pocl7
    exec "$@"
    ;;
intel) # it needs a newer C++ library than the one that Python would load first
    use intel
    LD_PRELOAD="$home/lib/libstdc++.so.6" exec "$@"
    ;;
rusticl22 | rusticl26)
    use "$name"
    export RUSTICL_ENABLE=llvmpipe LP_CL=1
    over_usr "$@"
    ;;
zink) # Rusticl 26 over Vulkan, as on a GPU
    use rusticl26
    export RUSTICL_ENABLE=llvmpipe GALLIUM_DRIVER=zink LIBGL_ALWAYS_SOFTWARE=1
    over_usr "$@"
    ;;
*) echo "There is no driver called $name." >&2 && exit 2 ;;
esac
