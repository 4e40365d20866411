#!/bin/sh
# Runs a command under Debian 13's kernel, in qemu. The guest has no network. It sees this system's
# programs, its Python and the checkout, and can change none of them. Usage: in_qemu.sh COMMAND...
set -eu
tools=$(cd "$(dirname "$0")" && pwd)
. "$tools/apt.sh"
root=${tools%/*}
home=$root/.drivers/linux
modules="netfs 9pnet 9pnet_virtio 9p" # in the order to load them

[ "$(uname -m)" = x86_64 ] || { echo "The guest is an x86-64 machine, and this is none." >&2 && exit 1; }
command -v qemu-system-x86_64 >/dev/null || apt_install --no-install-recommends qemu-system-x86 || {
    echo "This needs qemu; on Debian: sudo apt install qemu-system-x86" >&2
    exit 1
}

install_kernel() {
    rm -rf "$home"
    start_private_apt "$home/apt" trixie
    kernel=$(private_apt -s install --no-install-recommends linux-image-amd64 |
        sed -n 's/^Inst \(linux-image-[0-9][^ ]*\) .*/\1/p')
    (cd "$apt/archives" && private_apt download "$kernel" busybox-static)
    for package in "$apt"/archives/*.deb; do
        dpkg-deb --extract "$package" "$apt/files"
    done
    mkdir "$home/boot"
    cp "$apt"/files/boot/vmlinuz-* "$home/vmlinuz"
    cp "$apt/files/usr/bin/busybox" "$home/boot"
    for module in $modules; do
        "$home/boot/busybox" xzcat "$(find "$apt/files" -name "$module.ko.xz")" >"$home/boot/$module.ko"
    done
    rm -r "$apt"
    touch "$home/.installed"
}
if [ ! -e "$home/.installed" ]; then
    echo "Installing a kernel into .drivers/linux" >&2
    install_kernel
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r "$home/boot" "$work/boot"

# The outermost of the folders that the command needs, one on each line.
python - "$root" >"$work/boot/shares" <<'END'
import pathlib, sys
wanted = ["/usr", "/etc", sys.argv[1], sys.prefix, sys.base_prefix, *filter(None, sys.path)]
folders = {path for path in map(pathlib.Path, wanted) if path.is_dir()}
print(*sorted(path for path in folders if not folders & set(path.parents)), sep="\n")
END
python - "$PWD" "$@" >"$work/boot/command" <<'END'
import os, shlex, sys
variables = [f"{name}={os.environ.get(name, '')}" for name in ("PATH", "PYTHONPYCACHEPREFIX")]
variables += ["HOME=/tmp", "IN_QEMU=1"]
print(shlex.join(["cd", sys.argv[1]]), "&& exec", shlex.join(["env", *variables, *sys.argv[2:]]))
END
cat >"$work/boot/init" <<END
#!/busybox sh
/busybox mkdir -p /proc /sys /dev /tmp
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sysfs /sys
/busybox mount -t devtmpfs dev /dev
for module in $modules; do /busybox insmod /\$module.ko; done
for name in bin lib lib64; do /busybox ln -s usr/\$name /\$name; done
number=0
while IFS= read -r folder; do
    /busybox mkdir -p "\$folder"
    /busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 share\$((number += 1)) "\$folder"
done </shares
/bin/sh /command
echo \$? >/dev/ttyS1
/busybox reboot -f
END
chmod +x "$work/boot/init"
(cd "$work/boot" && find . | ./busybox cpio -o -H newc >../initramfs 2>/dev/null)

set --
number=0
while IFS= read -r folder; do
    options=security_model=none,readonly=on,multidevs=remap,mount_tag=share$((number += 1))
    set -- "$@" -virtfs "local,path=$(printf %s "$folder" | sed 's/,/,,/g'),$options"
done <"$work/boot/shares"

# The second serial port carries the command's exit status. Emulation needs no rights.
qemu-system-x86_64 -accel tcg -cpu Nehalem -m 2G -nodefaults -nic none -display none -no-reboot \
    -serial stdio -serial "file:$work/status" -kernel "$home/vmlinuz" -initrd "$work/initramfs" \
    -append "console=ttyS0 loglevel=1 panic=-1 mitigations=off" "$@" </dev/null
status=$(tr -dc 0-9 <"$work/status")
[ -n "$status" ] || echo "The guest ended before the command did." >&2
exit "${status:-1}"
