//! The first word of a record, through which the writer publishes the record to the reader.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::record::VTable;
use crate::primitives::AtomicPtr;
use crate::task::Word;

/// A tagged pointer that is empty, points to a task's [`VTable`], or marks the end of a block.
///
/// Headers are the only words of a block that the reader and the writer may access concurrently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Header(*mut ());

impl Header {
    /// No record has been published at this address yet.
    pub const EMPTY: Self = Self(ptr::null_mut());
    /// Set on a vtable pointer if the record is the first of a batch that is still open.
    const HELD_TAG: usize = 1;
    /// Set if the block ends at this header. The other bits are the address of the next block.
    const END_OF_BLOCK_TAG: usize = 2;
    /// Set on a vtable pointer if the record's task is a warm-up task.
    const WARM_UP_TAG: usize = 4;

    #[inline(always)]
    pub fn from_vtable(vtable: &'static VTable) -> Self {
        Self(ptr::from_ref(vtable).cast_mut().cast())
    }

    /// Returns an end-of-block marker that links to `next_block`.
    pub fn from_next_block(next_block: *mut Word) -> Self {
        debug_assert!(Word::is_valid_address(next_block));
        Self(next_block.cast::<()>().map_addr(|address| address | Self::END_OF_BLOCK_TAG))
    }

    #[inline(always)]
    pub fn with_held_tag(self) -> Self {
        Self(self.0.map_addr(|address| address | Self::HELD_TAG))
    }

    /// It has no branch, so that warm-up tasks do not train the branch predictor against the others.
    #[inline(always)]
    pub fn with_warm_up_tag_if(self, is_warm_up: bool) -> Self {
        Self(self.0.wrapping_byte_add(usize::from(is_warm_up) * Self::WARM_UP_TAG))
    }

    #[inline(always)]
    pub fn without_held_tag(self) -> Self {
        Self(self.0.map_addr(|address| address & !Self::HELD_TAG))
    }

    #[inline(always)]
    fn without_tags(self) -> Self {
        Self(self.0.map_addr(|address| address & !(Self::HELD_TAG | Self::END_OF_BLOCK_TAG | Self::WARM_UP_TAG)))
    }

    #[inline(always)]
    pub fn is_warm_up(self) -> bool {
        self.0.addr() & Self::WARM_UP_TAG != 0
    }

    #[inline(always)]
    pub fn is_held(self) -> bool {
        self.0.addr() & Self::HELD_TAG != 0
    }

    #[inline(always)]
    pub fn is_end_of_block(self) -> bool {
        self.0.addr() & Self::END_OF_BLOCK_TAG != 0
    }

    pub fn is_task(self) -> bool {
        self != Self::EMPTY && !self.is_end_of_block()
    }

    pub fn get_next_block(self) -> *mut Word {
        debug_assert!(self.is_end_of_block());
        self.without_tags().0.cast()
    }

    /// # Safety
    /// The header was created by [`Self::from_vtable`]. It may have tags.
    #[inline(always)]
    pub unsafe fn get_vtable(self) -> &'static VTable {
        let vtable = self.without_tags().0.cast::<VTable>();
        debug_assert!(self.is_task() && vtable.is_aligned());
        // SAFETY: removing the tags restores the `&'static VTable` that was passed to `from_vtable`.
        unsafe { &*vtable }
    }

    /// # Safety
    /// `address` is a word of an allocated block or a lane's sentinel, and the latest write to it stored a header.
    #[inline(always)]
    pub unsafe fn load(address: *mut Word) -> Self {
        // Acquire: pairs with the Release in `publish`.
        // SAFETY: the caller guarantees that the word is allocated and holds a header, so writes to it are atomic.
        let pointer = unsafe { as_atomic(address) }.load(Acquire);
        #[cfg(striped_loom)]
        assert_ne!(pointer.addr(), crate::models::shims::GARBAGE, "a header was read before it was cleared");
        Self(pointer)
    }

    /// Stores the header at `address`, which makes its record and the following empty header visible to the reader.
    ///
    /// # Safety
    /// `address` is a word of an allocated block or a lane's sentinel, and the reader accesses it only as a header.
    #[inline(always)]
    pub unsafe fn publish(self, address: *mut Word) {
        debug_assert!(self != Self::EMPTY);
        // Release: pairs with the Acquire in `load`, after which the reader may read the record.
        // SAFETY: the caller guarantees that the word is allocated, and that concurrent reads of it are atomic.
        unsafe { as_atomic(address) }.store(self.0, Release);
    }

    /// Stores the empty header at `address`.
    ///
    /// # Safety
    /// `address` is a word of an allocated block or a lane's sentinel, and the reader's cursor is not at it.
    #[inline(always)]
    pub unsafe fn clear(address: *mut Word) {
        // Relaxed: the reader reaches this word only through the `publish` that follows.
        // SAFETY: the caller guarantees that the word is allocated, and that no other thread is accessing it.
        unsafe { as_atomic(address) }.store(Self::EMPTY.0, Relaxed);
    }
}

/// # Safety
/// `address` stays allocated for `'a`, and all concurrent accesses to it go through this function.
#[cfg(not(striped_loom))]
#[inline(always)]
unsafe fn as_atomic<'a>(address: *mut Word) -> &'a AtomicPtr<()> {
    debug_assert!(Word::is_valid_address(address));
    // SAFETY: a `Word` has at least the size and alignment of an `AtomicPtr`. The caller guarantees the lifetime, and
    // that no non-atomic access is concurrent.
    unsafe { AtomicPtr::from_ptr(address.cast()) }
}

/// # Safety
/// `address` stays allocated for `'a`.
#[cfg(striped_loom)]
unsafe fn as_atomic<'a>(address: *mut Word) -> &'a AtomicPtr<()> {
    debug_assert!(Word::is_valid_address(address));
    // SAFETY: the shim keeps the cell alive until another block is allocated at `address`.
    unsafe { &*crate::models::shims::get_header_cell(address.addr()) }
}
