//! Safe wrappers for the processor instructions and system calls that the library uses.
#![allow(unsafe_code)]

pub(crate) mod affinity;
pub(crate) mod barrier;
pub(crate) mod clock;
mod counter;
pub(crate) mod fork;
pub(crate) mod futex;
mod hot_locals;
pub(crate) mod memory;
#[cfg(all(feature = "fd", unix))]
pub(crate) mod poller;
#[cfg(all(feature = "stack", target_os = "linux"))]
pub(crate) mod stack;
pub(crate) mod sysfs;
pub(crate) mod thread;
mod ticks;
mod word_copy;

pub(crate) use hot_locals::HOT_LOCALS;
pub(crate) use ticks::{Ticks, TicksCell};
pub(crate) use word_copy::{SMALL_TASK_BYTES, copy_by_words};

use std::mem::MaybeUninit;

/// Returns whether the comma-separated list in the environment variable `STRIPED_EXECUTOR_AVOID` contains `facility`.
fn is_facility_disabled(facility: &str) -> bool {
    std::env::var("STRIPED_EXECUTOR_AVOID").is_ok_and(|list| list.split(',').any(|name| name.trim() == facility))
}

/// Returns the process's current soft limit on `resource`, as a decimal number or "unlimited".
#[cfg(target_os = "linux")]
fn format_soft_limit(resource: u32) -> String {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel writes one `rlimit`.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    if limit.rlim_cur == libc::RLIM_INFINITY { "unlimited".into() } else { limit.rlim_cur.to_string() }
}

#[cfg(all(target_os = "linux", any(feature = "fd", not(striped_loom))))]
fn to_timespec(duration: std::time::Duration) -> libc::timespec {
    // SAFETY: all zeros is a valid `timespec`, whatever padding the target gives it.
    let mut timespec: libc::timespec = unsafe { std::mem::zeroed() };
    timespec.tv_sec = duration.as_secs().min(i32::MAX as u64) as _;
    timespec.tv_nsec = duration.subsec_nanos() as _;
    timespec
}

/// Sets the calling thread's timer slack to 1 ns. By default Linux may extend each sleep by 50 µs.
pub(crate) fn minimize_timer_slack() {
    // SAFETY: the call takes no pointers. If it fails, the thread keeps the default timer slack.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
    }
}

/// Prefetches the cache line at `address` for reading.
#[inline(always)]
pub(crate) fn prefetch_for_read<T>(address: *const T) {
    // SAFETY: a prefetch is a hint. It changes no memory and can't fault, for any `address`.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: a prefetch is a hint. It changes no memory and can't fault, for any `address`.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    let _ = address;
}

/// Prefetches the cache line at `address` for writing.
#[inline(always)]
pub(crate) fn prefetch_for_write<T>(address: *const T) {
    prefetch_ahead_for_write::<0>(address.cast());
}

/// Prefetches the cache line at `address + BYTES` for writing. The offset is encoded in the instruction.
#[inline(always)]
pub(crate) fn prefetch_ahead_for_write<const BYTES: usize>(address: *const ()) {
    // SAFETY: a prefetch is a hint. It changes no memory and can't fault, for any `address`.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "prefetchw [{} + {}]", in(reg) address.addr(), const BYTES, options(nomem, nostack, preserves_flags)
        );
    }
    // SAFETY: a prefetch is a hint. It changes no memory and can't fault, for any `address`.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "prfm pstl1keep, [{}, #{}]", in(reg) address.addr(), const BYTES, options(nomem, nostack, preserves_flags)
        );
    }
    let _ = address;
}

/// Prevents the compiler from turning the calling branch into a conditional move.
#[inline(always)]
pub(crate) fn prevent_conditional_move() {
    // SAFETY: the assembly contains no instructions.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// Returns `word` unchanged. The compiler can't merge the load that produced `word` with adjacent loads.
#[inline(always)]
pub(crate) fn pass_through_register(#[allow(unused_mut)] mut word: MaybeUninit<u64>) -> MaybeUninit<u64> {
    // SAFETY: the assembly contains no instructions.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) word, options(pure, nomem, nostack, preserves_flags));
    }
    word
}

/// Creates an in-memory file with no path, which is deleted when its last descriptor is closed.
#[cfg(feature = "publish")]
pub(crate) fn create_anonymous_file(_name: &std::ffi::CStr) -> std::io::Result<std::fs::File> {
    // SAFETY: `_name` is NUL-terminated.
    #[cfg(target_os = "linux")]
    return match unsafe { libc::memfd_create(_name.as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(std::io::Error::last_os_error()),
        // SAFETY: `descriptor` is newly opened, and has no other owner.
        descriptor => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor) }),
    };
    #[cfg(not(target_os = "linux"))]
    Err(std::io::Error::other("only Linux is supported"))
}
