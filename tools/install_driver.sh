#!/bin/sh
# Installs an OpenCL driver into .drivers/NAME, and changes nothing else. It needs no root.
# Usage: install_driver.sh intel|pocl7|rusticl22|rusticl26
set -eu
. "$(dirname "$0")/apt.sh"
home=$(cd "$(dirname "$0")/.." && pwd)/.drivers/$1

from_conda_forge() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "This driver comes from conda-forge; install micromamba, mamba or conda." >&2
        exit 1
    }
    "$conda" create --yes --quiet --prefix "$home" --override-channels --channel conda-forge "$@"
}

# Unpacks Mesa with all that it needs, from the mirror that this system uses. Usage: SUITE...
# The last suite is the one that Mesa comes from.
from_debian() {
    start_private_apt "$home/apt" "$@"
    private_apt install --yes --download-only --no-install-recommends --target-release "$suite" \
        mesa-opencl-icd mesa-vulkan-drivers
    for package in "$apt"/archives/*.deb; do
        dpkg-deb --extract "$package" "$home"
    done
    rm -r "$apt"
}

rm -rf "$home"
case $1 in
intel) from_conda_forge intel-opencl-rt ;;
pocl7) from_conda_forge 'pocl-cpu=7' ;;
rusticl22) from_debian bookworm ;;
rusticl26) from_debian trixie trixie-backports ;;
*) echo "There is no driver called $1." >&2 && exit 2 ;;
esac
touch "$home/.installed"
