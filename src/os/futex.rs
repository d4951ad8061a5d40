//! Blocking on an atomic word. Unlike `thread::park`, this doesn't use the thread's park token, which tasks may need.

use std::time::Duration;

use crate::primitives::AtomicU32;

#[derive(Default)]
pub(crate) struct Futex {
    pub word: AtomicU32,
    #[cfg(any(striped_loom, not(target_os = "linux")))]
    mutex: crate::primitives::Mutex<()>,
    #[cfg(any(striped_loom, not(target_os = "linux")))]
    condvar: Condvar,
}

#[cfg(all(target_os = "linux", not(striped_loom)))]
impl Futex {
    /// If `word` equals `expected`, blocks until `wake` is called, a signal arrives or `timeout` elapses.
    pub fn wait(&self, expected: u32, timeout: Duration) {
        let relative_timeout = super::to_timespec(timeout);
        let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: both pointers are valid for the whole call, and the kernel only reads them.
        unsafe { libc::syscall(libc::SYS_futex, self.word.as_ptr(), operation, expected, &raw const relative_timeout) };
    }

    /// Wakes one blocked thread. The caller must modify `word` first.
    pub fn wake(&self) {
        // SAFETY: the kernel uses the address only as a key.
        unsafe { libc::syscall(libc::SYS_futex, self.word.as_ptr(), libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG, 1) };
    }
}

#[cfg(striped_loom)]
use loom::sync::Condvar;
#[cfg(all(not(striped_loom), not(target_os = "linux")))]
use std::sync::Condvar;

#[cfg(any(striped_loom, not(target_os = "linux")))]
impl Futex {
    /// If `word` equals `expected`, blocks until `wake` is called or `timeout` elapses. Loom ignores `timeout`.
    pub fn wait(&self, expected: u32, timeout: Duration) {
        let guard = crate::primitives::lock(&self.mutex);
        // Relaxed: `mutex` orders this load with `wake`.
        if self.word.load(std::sync::atomic::Ordering::Relaxed) == expected {
            let _wait_result = self.condvar.wait_timeout(guard, timeout);
        }
    }

    /// Wakes one blocked thread. The caller must modify `word` first.
    pub fn wake(&self) {
        let _guard = crate::primitives::lock(&self.mutex);
        self.condvar.notify_one();
    }
}
