//! The synchronisation primitives of the protocols, in one module so that loom can replace them.

use std::sync::PoisonError;

#[cfg(not(striped_loom))]
pub(crate) use {
    boxcar::Vec as AppendList,
    std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, fence},
    std::sync::{Mutex, MutexGuard},
    std::thread_local,
};

#[cfg(striped_loom)]
pub(crate) use {
    crate::models::shims::{AppendList, thread_local},
    loom::cell::UnsafeCell,
    loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, fence},
    loom::sync::{Mutex, MutexGuard},
};

/// The standard `UnsafeCell` with the API of loom's, which checks each access for a data race.
///
/// The pointer that a closure receives must not be used after the closure returns, or loom would miss that access.
#[cfg(not(striped_loom))]
#[repr(transparent)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(striped_loom))]
impl<T> UnsafeCell<T> {
    #[inline(always)]
    pub fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    /// Calls `read` with a pointer to the value.
    #[inline(always)]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    /// Calls `write` with a mutable pointer to the value.
    #[inline(always)]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// A `debug_assert!` for a condition that loads an atomic.
///
/// It is disabled under loom, where an additional load changes the set of interleavings that a model explores.
macro_rules! debug_assert_outside_loom {
    ($($argument:tt)+) => {
        if cfg!(not(striped_loom)) {
            debug_assert!($($argument)+);
        }
    };
}
pub(crate) use debug_assert_outside_loom;

/// Locks `mutex` and ignores poisoning, because no user code runs under any of the library's locks.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
