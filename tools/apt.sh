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
