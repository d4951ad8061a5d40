//! Substitutes for the memory and the types that loom cannot instrument.
//!
//! Each substitute provides no stronger ordering than the original does.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicPtr, AtomicUsize};

/// Adds the `const` syntax to loom's `thread_local!`.
macro_rules! loom_thread_local {
    ($($(#[$attribute:meta])* static $name:ident: $value_type:ty = const { $value:expr };)*) => {
        $(loom::thread_local!($(#[$attribute])* static $name: $value_type = $value);)*
    };
}
pub(crate) use loom_thread_local as thread_local;

// loom runs all threads of a model on one OS thread, so they share these variables.
std::thread_local! {
    /// Keyed by the word's address. The values are boxed, so that pointers to them survive a rehash.
    static WORD_CELLS: RefCell<HashMap<usize, Box<WordCells>>> = RefCell::default();
    /// A model that never closes or parks sets this, to select the submit path without fences.
    pub(crate) static HAS_MEMBARRIER: Cell<bool> = const { Cell::new(false) };
}

/// The value of a header before it is cleared. In a real ring, it would be the bytes of an earlier record.
pub(crate) const GARBAGE: usize = 0xbad0;

/// The loom objects for one word of a lane. They cannot be stored in the lane's untyped memory.
struct WordCells {
    /// Replaces the word when it is used as a header.
    header: AtomicPtr<()>,
    /// Records the accesses to the word when it starts a payload. The payload itself stays in the lane.
    payload: UnsafeCell<()>,
}

/// Creates the cells for `word_count` words from `base_address`, and replaces any earlier cells of those addresses.
pub(crate) fn make_word_cells(base_address: usize, word_count: usize) {
    WORD_CELLS.with_borrow_mut(|cells_by_address| {
        for word_index in 0..word_count {
            let cells = WordCells {
                header: AtomicPtr::new(std::ptr::without_provenance_mut(GARBAGE)),
                payload: UnsafeCell::new(()),
            };
            cells_by_address.insert(base_address + word_index * size_of::<u64>(), Box::new(cells));
        }
    });
}

/// Returns the atomic that replaces the header at `address`.
pub(crate) fn get_header_cell(address: usize) -> *const AtomicPtr<()> {
    WORD_CELLS.with_borrow(|cells_by_address| &raw const cells_by_address[&address].header)
}

/// Records a write of the payload at `address`. The model fails unless every earlier access happened before it.
pub(crate) fn track_payload_write(address: usize) {
    WORD_CELLS.with_borrow(|cells_by_address| cells_by_address[&address].payload.with_mut(|_| ()));
}

/// Records a read of the payload at `address`. The model fails unless every earlier write happened before it.
pub(crate) fn track_payload_read(address: usize) {
    WORD_CELLS.with_borrow(|cells_by_address| cells_by_address[&address].payload.with(|_| ()));
}

/// A substitute for `boxcar::Vec`, which publishes an item with `Release` and reads it with `Acquire`.
///
/// Only one thread at a time may push.
pub(crate) struct AppendList<T> {
    items: boxcar::Vec<T>,
    count: AtomicUsize,
}

impl<T> AppendList<T> {
    pub fn new() -> Self {
        Self { items: boxcar::Vec::new(), count: AtomicUsize::new(0) }
    }

    pub fn push(&self, item: T) -> usize {
        self.items.push(item);
        self.count.fetch_add(1, Release)
    }

    pub fn count(&self) -> usize {
        self.count.load(Acquire)
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.items.iter().take(self.count())
    }
}

impl<T> std::ops::Index<usize> for AppendList<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        &self.items[index]
    }
}
