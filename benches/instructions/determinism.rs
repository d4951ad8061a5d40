//! Replaces two functions of the C library, so that the counts depend on neither time nor random seeds.
//!
//! The library calibrates the time-stamp counter against `clock_gettime`, which runs [`SLOWDOWN`] times too slowly
//! here. So the library executes its real `rdtsc` paths, but measures every interval as a few nanoseconds. No time
//! slice expires, no stripe parks, keys are sampled at the rate of a saturated producer, and every duration is recorded
//! in the histograms' buckets for short durations.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::time::Duration;

/// The factor by which the clock is slowed. The clock must still advance during the library's 4 ms calibration.
pub const SLOWDOWN: u32 = 2_000_000;
/// Ensures that an absolute deadline computed from the slow clock is later than the kernel's current time.
const CLOCK_OFFSET: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

thread_local! {
    static CLOCK_CALL_COUNT: Cell<u64> = const { Cell::new(0) };
}

/// Returns how often the calling thread has called `clock_gettime`.
pub fn get_clock_call_count() -> u64 {
    CLOCK_CALL_COUNT.get()
}

/// # Safety
/// `time` is valid for reads and writes.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    debug_assert!(!time.is_null() && time.is_aligned(), "`time` is null or misaligned: {time:p}");
    CLOCK_CALL_COUNT.set(CLOCK_CALL_COUNT.get() + 1);
    // SAFETY: the kernel writes one `timespec`.
    let status = unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) };
    if status == 0 && clock == libc::CLOCK_MONOTONIC {
        // SAFETY: the caller guarantees that `time` is valid, and the kernel has initialised it.
        let time = unsafe { &mut *time };
        let slow_time = CLOCK_OFFSET + Duration::new(time.tv_sec as u64, time.tv_nsec as u32) / SLOWDOWN;
        time.tv_sec = slow_time.as_secs() as i64;
        time.tv_nsec = slow_time.subsec_nanos().into();
    }
    status as c_int
}

/// Fixes the seed of `RandomState`, and with it the probe lengths in a `Keyed`.
///
/// # Safety
/// `buffer` is valid for writes of `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, length: usize, _flags: c_uint) -> isize {
    debug_assert!(length == 0 || !buffer.is_null(), "`buffer` is null, but `length` is {length}");
    // SAFETY: the caller guarantees that `buffer` has `length` bytes.
    unsafe { buffer.write_bytes(0x5a, length) };
    length as isize
}

/// Returns whether the process has registered for `membarrier`. If it has not, each submit executes a fence.
pub fn is_membarrier_registered() -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0 }
}
