#!/bin/sh
# Runs a program on an emulated Xeon with AVX-512: run-with-avx512.sh FOLDER PROGRAM [ARGUMENT...]
# qemu has no AVX-512, so this boots Debian's kernel in Bochs. FOLDER holds the machine's files.
set -eu

mkdir -p "$1"
program=$(realpath "$2")
cd "$1"
shift 2

if [ ! -f disc/linux ]; then
  apt-get -qq -o APT::Sandbox::User=root download \
    "$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $2 }')"
  dpkg-deb --extract linux-image-*.deb kernel
  mkdir -p disc
  cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
  cp kernel/boot/vmlinuz-* disc/linux
  rm -r kernel linux-image-*.deb
fi

rm -rf root console
mkdir root
cp /bin/busybox root
cp "$program" root/program
ldd "$program" | grep -o '/[^ ]*' | xargs cp --parents --target-directory root
printf '%s\0' "$@" >root/arguments
cat >root/init <<'END'
#!/busybox sh
/busybox mkdir /proc && /busybox mount -t proc proc /proc
/busybox grep -q avx512bw /proc/cpuinfo && /busybox xargs -0 /program </arguments
echo "exit status $?"
/busybox sleep 1
/busybox poweroff -f
END
chmod +x root/init
(cd root && find . | cpio --quiet --create --format newc) >disc/initrd

# Bochs misreports the size of the compacted register state, and Linux would then turn AVX off.
cat >disc/isolinux.cfg <<'END'
default linux initrd=initrd console=ttyS0,115200 quiet mitigations=off clearcpuid=321,323
END
xorriso -as mkisofs -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 \
  -boot-info-table disc
cat >bochsrc <<'END'
cpu: model=corei7_skylake_x, ips=200000000
megs: 1024
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
sound: driver=dummy
log: log
END
# Debian's Bochs starts in its debugger, and ends with a failure when the machine powers off.
echo continue >debugger
TERM=vt100 timeout 3600 bochs -q -f bochsrc -rc debugger </dev/null >screen 2>&1 || true
cat console
grep -q '^exit status 0' console
