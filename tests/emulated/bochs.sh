#!/usr/bin/env bash
# Runs an x86-64 Linux program on an emulated processor that has AVX-512 VNNI and AVX-VNNI.
#
#     bochs.sh PROGRAM [ARG...]
#
# The program runs in Bochs on one core, with its shared libraries, the TENSORITE_* variables, and no other files or
# network. Its standard output and error both come out on standard output, and its exit status is this script's;
# 124 means that time ran out, and 125 that the emulation failed. Needs an x86-64 Debian 12 or later, but not root.
#
#     BOCHS_CPU       the processor model (sapphire_rapids; tigerlake has AVX-512 without AVX-VNNI)
#     BOCHS_TIMEOUT   seconds for the boot and the program together (300)
set -Eeuo pipefail
trap 'exit 125' ERR

fail() {
    echo "bochs.sh: $1" >&2
    exit "${2:-125}"
}

[[ $# -ge 1 ]] || fail "usage: bochs.sh PROGRAM [ARG...]"
[[ -f $1 && -x $1 ]] || fail "$1 is not an executable file"
program=$1
shift

suite=trixie # Debian 13 has Bochs 3.0; Debian 12's Bochs has no model with AVX-VNNI.
seconds=${BOCHS_TIMEOUT:-300}
cache=$(realpath -m "${TENSORITE_CI_CACHE:-$HOME/.cache/tensorite-ci}")
tools=$cache/bochs-$suite
libraries=$tools/usr/lib/x86_64-linux-gnu
# The tools come from another release than the system's, so they run on their own C library.
loader=("$libraries/ld-linux-x86-64.so.2" --library-path "$libraries:$libraries/pulseaudio")
mkdir -p "$cache"
work=$(mktemp -d "$cache/bochs-run.XXXXXX")
trap 'jobs -pr | xargs -r kill; rm -rf "$work"' EXIT

# Unpacks the tools into the cache. This apt has a state of its own, so the system's packages are left alone.
fetch_tools() (
    mkdir -p "$work"/apt/{lists,archives}/partial
    cd "$work/apt"
    # shellcheck disable=SC2016 # The format is apt's own.
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | sed -n '/security/!{p;q}')
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >sources.list
    apt=(-qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::Lists="$PWD/lists"
        -o Dir::State::Status=/dev/null -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)")
    apt-get "${apt[@]}" update --error-on=any
    apt-get "${apt[@]}" install --download-only --no-install-recommends \
        bochs bochs-term bochsbios vgabios busybox-static genisoimage isolinux syslinux-common
    kernel=$(apt-cache "${apt[@]}" -q=0 depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')
    apt-get "${apt[@]}" download "$kernel"
    for package in archives/*.deb; do dpkg-deb --extract "$package" tools; done
    dpkg-deb --fsys-tarfile linux-image-*.deb | tar -x -C tools ./boot
    mv -T tools "$tools"
)

# Prints its arguments as words for the guest's shell.
quote() {
    local word
    for word; do printf "'%s' " "${word//\'/\'\\\'\'}"; done
}

# The guest's only file system. Its serial ports carry the kernel's log, the program's output and the exit status.
pack_initramfs() {
    local root=$work/root name variables=()
    mkdir -p "$root"/{bin,dev,proc,sys,tmp,program}
    cp "$tools/usr/bin/busybox" "$root/bin"
    name=/program/$(basename "$program")
    cp "$program" "$root$name"
    # ldd fails on a static program, which needs nothing.
    { ldd "$program" 2>/dev/null || true; } | awk '/\// { print $(NF - 1) }' | xargs -r cp -L --parents -t "$root"
    for variable in $(compgen -e TENSORITE_ || true); do variables+=("$variable=${!variable}"); done
    cat >"$root/init" <<INIT
#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
cd /tmp
stty -F /dev/ttyS1 115200 raw
{ env $(quote "${variables[@]}" "$name" "$@") </dev/null 2>&1; echo \$? >/status; } | cat >/dev/ttyS1
cat /status >/dev/ttyS2
poweroff -f
INIT
    chmod +x "$root/init"
    (cd "$root" && find . | "$tools/usr/bin/busybox" cpio -o -H newc 2>/dev/null)
}

# Bochs cannot load a kernel itself, so it boots from a CD.
make_cd() {
    cp "$tools"/boot/vmlinuz-* "$work/cd/linux"
    cp "$tools"/usr/lib/{ISOLINUX/isolinux.bin,syslinux/modules/bios/ldlinux.c32} "$work/cd"
    local options=(
        'console=ttyS0,115200' quiet
        panic=-1 reboot=triple # A kernel panic stops Bochs at once.
        noxsaves # Linux turns AVX off if it doubts Bochs's XSAVES sizes.
        no5lvl   # With five-level paging, Bochs fails on the return from the BIOS's SMM handler.
        tsc_early_khz=100000 # The rate given to Bochs below. At the model's own, each delay is many times longer.
        mitigations=off cryptomgr.notests nokaslr # These only shorten the boot.
    )
    echo "default linux initrd=initrd ${options[*]}" >"$work/cd/isolinux.cfg"
    "${loader[@]}" "$tools/usr/bin/genisoimage" -quiet -o "$work/boot.iso" \
        -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table "$work/cd"
}

[[ -d $tools ]] || fetch_tools >&2
mkdir "$work/cd"
pack_initramfs "$@" >"$work/cd/initrd"
make_cd

cd "$work"
cat >bochsrc <<CONFIG
cpu: model=${BOCHS_CPU:-sapphire_rapids}, ips=100000000, reset_on_triple_fault=0
memory: guest=512, host=512
romimage: file="$tools/usr/share/bochs/BIOS-bochs-latest", options=fastboot
vgaromimage: file="$tools/usr/share/vgabios/vgabios.bin"
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=kernel.log
com2: enabled=1, mode=file, dev=output
com3: enabled=1, mode=file, dev=status
display_library: term
sound: driver=dummy
speaker: enabled=0
panic: action=fatal
error: action=ignore
info: action=ignore
CONFIG
touch kernel.log output status
TERM=dumb LTDL_LIBRARY_PATH=$libraries/bochs/plugins timeout --kill-after=1 --foreground "$seconds" \
    "${loader[@]}" "$tools/usr/bin/bochs-bin" -q -f bochsrc </dev/null >bochs.log 2>&1 &
emulator=$!
tail -n +1 -s 0.2 -f --pid="$emulator" output &
ended=0
wait "$emulator" || ended=$?
wait

status=$(tr -dc 0-9 <status)
[[ -z $status ]] || exit "$status"
tail -n 20 kernel.log bochs.log >&2
[[ $ended != 124 && $ended != 137 ]] || fail "no result after $seconds seconds" 124
fail "the emulator stopped before the program ended"
