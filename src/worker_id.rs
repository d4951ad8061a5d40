//! The process-wide identity of executors and of the threads that run their tasks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

static NAMES: boxcar::Vec<&str> = boxcar::Vec::new();
static NAME_INDICES: Mutex<BTreeMap<&str, u32>> = Mutex::new(BTreeMap::new());

/// An interned executor name. The string is never freed, so an error can hold it without a reference count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ExecutorName(u32);

impl ExecutorName {
    pub fn intern(name: &str) -> Self {
        let mut indices = NAME_INDICES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&index) = indices.get(name) {
            return Self(index);
        }
        let name: &'static str = Box::leak(name.into());
        let index = u32::try_from(NAMES.push(name)).expect("a process has fewer than 2^32 executor names");
        indices.insert(name, index);
        Self(index)
    }

    pub fn as_str(self) -> &'static str {
        NAMES[self.0 as usize]
    }

    pub fn to_bits(self) -> u32 {
        self.0
    }

    /// `bits` must come from [`Self::to_bits`].
    pub fn from_bits(bits: u32) -> Self {
        Self(bits)
    }
}

/// The process-wide id of a worker, or of an outside thread while it runs an unordered task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WorkerId {
    serial_number: u64,
    pub executor: ExecutorName,
    /// The worker's index in its executor. For an outside thread, it equals the executor's worker count.
    pub index: usize,
}

impl WorkerId {
    /// Returns an id that differs from every earlier one.
    pub fn new(executor: ExecutorName, index: usize) -> Self {
        static NEXT_SERIAL_NUMBER: AtomicU64 = AtomicU64::new(0);
        // Relaxed: the number only has to be unique.
        Self { serial_number: NEXT_SERIAL_NUMBER.fetch_add(1, Relaxed), executor, index }
    }
}
