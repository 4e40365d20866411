# Sourced. `apt_install PACKAGE...` fails, without asking for a password, where apt may not be used.
apt_install() {
    command -v apt-get >/dev/null || return 1
    sudo=
    if [ "$(id -u)" != 0 ]; then
        sudo -n true 2>/dev/null || return 1
        sudo="sudo -n"
    fi
    echo "Installing $* with apt"
    $sudo apt-get update -qq
    "$(dirname "$0")/quietly.sh" $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y "$@"
}

# `start_private_apt FOLDER SUITE...` lets `private_apt` download from these releases of Debian, by
# way of this system's mirror. It needs no root. It sets `apt` to FOLDER, and `suite` to the last.
start_private_apt() {
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$') || {
        echo "This needs packages from Debian, and apt knows no mirror of it." >&2
        exit 1
    }
    apt=$1
    shift
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    : >"$apt/status"
    for suite; do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
    done >"$apt/sources.list"
    private_apt update
}

private_apt() {
    apt-get -q -o Dir::State="$apt" -o Dir::State::status="$apt/status" -o Dir::Cache="$apt" \
        -o Dir::Etc::SourceList="$apt/sources.list" -o Dir::Etc::SourceParts=- \
        -o APT::Sandbox::User="$(id -un)" "$@"
}
