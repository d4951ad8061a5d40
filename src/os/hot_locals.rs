//! The thread-local variables that a warm submit reads. They are in one struct, so that they share a cache line.

use std::cell::Cell;
use std::ptr;

/// It has no destructor, so an access needs no liveness check.
#[repr(align(32))]
pub(crate) struct HotLocals {
    /// Owned by `warm_up`.
    pub is_warming_up: Cell<bool>,
    /// Owned by `os::fork`.
    pub fork_generation: Cell<u32>,
    /// Owned by `metrics::keys`.
    pub submits_until_sample: Cell<u32>,
    /// This and `current_writers` are owned by `lane::thread_lanes`.
    pub current_lanes_id: Cell<u64>,
    pub current_writers: Cell<*mut ()>,
}

thread_local! {
    pub(crate) static HOT_LOCALS: HotLocals = const {
        HotLocals {
            is_warming_up: Cell::new(false),
            fork_generation: Cell::new(super::fork::NO_GENERATION),
            submits_until_sample: Cell::new(1),
            current_lanes_id: Cell::new(0),
            current_writers: Cell::new(ptr::null_mut()),
        }
    };
}
