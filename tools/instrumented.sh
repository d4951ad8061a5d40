#!/usr/bin/env bash
# Runs the library's tests under a sanitizer or an emulator, or checks that it compiles for macOS and Windows.
#   tools/instrumented.sh address | thread | aarch64 [arguments of cargo test]
#   tools/instrumented.sh other-systems
# All but `address` rebuild the standard library. They use rustup's rust-src if it is installed, and otherwise install
# an older toolchain with its source from conda-forge, by micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."

# The latest release whose source conda-forge has.
fallback_version=1.96
# Library features that are stable in the project's Rust version, and unstable in the fallback. If the fallback reports
# error E0658, add the feature that it names.
fallback_features=allocator_api,drop_guard,int_format_into,int_lowest_highest_one

mode=${1:-}
build_directory=$(realpath -m "${CARGO_TARGET_DIR:-target}")
cargo_options=(--package striped-executor --all-features)
rust_flags=(--cfg striped_instrumented)

# Puts the fallback's cargo and rustc first in PATH, and installs them if necessary.
use_fallback_toolchain() {
  local prefix=$build_directory/rust-$fallback_version
  local alloc_fmt=$prefix/lib/rustlib/src/rust/library/alloc/src/fmt.rs
  # Two modes may start at the same time.
  mkdir -p "$build_directory"
  exec 9>"$prefix.lock"
  flock 9
  if [ ! -e "$prefix/installed" ]; then
    if ! command -v micromamba >/dev/null; then
      echo "$mode needs the standard library's source: run 'rustup component add rust-src', or install micromamba" >&2
      exit 1
    fi
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
      "rust=$fallback_version" "rust-src=$fallback_version"
    # The fallback has `NumBuffer` only in `core::fmt`.
    echo '#[unstable(feature = "int_format_into", issue = "138215")] pub use core::fmt::NumBuffer;' |
      cat "$alloc_fmt" - >"$alloc_fmt.new"
    # A rename, because the original is a hard link into micromamba's package cache.
    mv "$alloc_fmt.new" "$alloc_fmt"
    touch "$prefix/installed"
  fi
  exec 9>&-
  # Only the workspace's crates get the features: a `no_std` dependency would reject those of `std` as unknown.
  cat >"$prefix/enable-features.$$" <<WRAPPER
#!/bin/sh
exec "\$@" '-Zcrate-attr=feature($fallback_features)' -Aunused_features
WRAPPER
  chmod +x "$prefix/enable-features.$$"
  mv "$prefix/enable-features.$$" "$prefix/enable-features"
  export PATH=$prefix/bin:$PATH RUSTC=$prefix/bin/rustc RUSTC_WORKSPACE_WRAPPER=$prefix/enable-features
  cargo_options+=(--ignore-rust-version)
}

rebuild_standard_library() {
  [ -d "$(rustc --print sysroot)/lib/rustlib/src/rust/library" ] || use_fallback_toolchain
  # `cargo test` would add `test` by itself, and `cargo run` would then rebuild every dependency without it.
  export CARGO_UNSTABLE_BUILD_STD=std,test
}

# Settings are in the environment, so that the `cargo run` in tests/examples.rs inherits them.
export RUSTC_BOOTSTRAP=1 STRIPED_TEST_INSTRUMENTED=1 CARGO_INCREMENTAL=0
export CARGO_PROFILE_DEV_DEBUG=${CARGO_PROFILE_DEV_DEBUG:-line-tables-only}
# ThreadSanitizer and the emulator run unoptimised code so slowly that optimising it saves time.
export CARGO_PROFILE_DEV_OPT_LEVEL=1 CARGO_PROFILE_DEV_LTO=off
export CARGO_TARGET_DIR=$build_directory/$mode
CARGO_BUILD_TARGET=$(rustc --print host-tuple)
export CARGO_BUILD_TARGET

case "$mode" in
address)
  CARGO_PROFILE_DEV_OPT_LEVEL=0
  rust_flags+=(-Zsanitizer=address)
  ;;
thread)
  # Without an instrumented standard library, it reports false races on `Mutex`.
  rebuild_standard_library
  rust_flags+=(-Zsanitizer=thread)
  ;;
aarch64)
  rebuild_standard_library
  rust_flags+=(--cfg striped_emulated)
  CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu
  export STRIPED_TEST_EMULATOR="qemu-aarch64 -L /usr/aarch64-linux-gnu"
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$STRIPED_TEST_EMULATOR
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
  ;;
other-systems)
  rebuild_standard_library
  CARGO_UNSTABLE_BUILD_STD=std
  RUSTFLAGS="-Dwarnings ${rust_flags[*]}" exec cargo check "${cargo_options[@]}" \
    --target aarch64-apple-darwin --target x86_64-pc-windows-msvc
  ;;
*)
  sed -n '2,6s/^# //p' "$0" >&2
  exit 2
  ;;
esac

shift
# The unit tests and every integration test target.
[ $# != 0 ] || set -- --tests --no-fail-fast
RUSTFLAGS=${rust_flags[*]} exec cargo test "${cargo_options[@]}" "$@"
