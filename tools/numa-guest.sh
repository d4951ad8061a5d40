#!/usr/bin/env bash
# Boots a real kernel on two emulated NUMA nodes, and runs tests/numa.rs there. It proves pins and page placement,
# not timing. It needs Debian on x86-64, with qemu-system-x86, busybox-static, cpio and jq.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(realpath -m "${CARGO_TARGET_DIR:-target}/numa-guest")
root=$work/root
rm -rf "$root"
mkdir -p "$root"/{bin,proc,sys,dev}

# Linux 6.12 or later, for its fair server. Debian 12 has that under a name of its own.
if ! compgen -G "$work/kernel/boot/vmlinuz-*" >/dev/null; then
  package=$(apt-cache depends linux-image-6.12-cloud-amd64 linux-image-cloud-amd64 |
    awk '/Depends: linux-image/ && !found++ {print $2}')
  (mkdir -p "$work/kernel" && cd "$work/kernel" && apt-get download -qq "$package" && dpkg-deb --fsys-tarfile ./*.deb | tar x ./boot && rm ./*.deb)
fi

cargo test --workspace --no-run --message-format json |
  jq -r 'select(.executable and (.target.name == "numa" or (.target.name == "stripectl" and (.profile.test | not))))
         | "\(.target.name) \(.executable)"' |
  while read -r name program; do
    strip -o "$root/bin/$name" "$program"
    ldd "$program" | grep -o '/[^ ]*' | xargs cp --parents -L -t "$root"
  done
cp "$(command -v busybox)" "$root/bin/"
cat >"$root/init" <<'INIT'
#!/bin/busybox sh
busybox mount -t proc proc /proc
busybox mount -t sysfs sysfs /sys
busybox mount -t devtmpfs dev /dev
busybox mount -t cgroup2 cgroup /sys/fs/cgroup
busybox mount -t debugfs debugfs /sys/kernel/debug
export PATH=/bin
stripectl topology && numa --ignored --test-threads 1 --nocapture && echo "the guest passed"
busybox poweroff -f
INIT
chmod +x "$root/init"
(cd "$root" && find . | cpio --quiet -o -H newc) >"$work/initramfs"

kernels=("$work"/kernel/boot/vmlinuz-*)
# The emulator runs all CPUs on one thread. With a thread for each, one CPU can execute a stale translation of a
# breakpoint that the kernel has patched away, and the kernel dies with `Oops: int3`.
# With `-icount`, the guest's clock advances 1 ns for each instruction, so a stall of the host takes no time in it.
timeout 900 qemu-system-x86_64 -nographic -no-reboot -nic none -cpu Skylake-Client -m 1G \
  -accel tcg,thread=single -icount shift=0,sleep=off \
  -smp 8,sockets=2,cores=2,threads=2 \
  -object memory-backend-ram,id=m0,size=512M -numa node,nodeid=0,cpus=0-3,memdev=m0 \
  -object memory-backend-ram,id=m1,size=512M -numa node,nodeid=1,cpus=4-7,memdev=m1 \
  -kernel "${kernels[0]}" -initrd "$work/initramfs" \
  -append "console=ttyS0 quiet panic=-1 isolcpus=6,7 nohz_full=6,7 tsc=reliable" </dev/null 2>"$work/qemu.log" |
  tr -d '\r\033' | tee "$work/console.log"
grep -q "the guest passed" "$work/console.log"
