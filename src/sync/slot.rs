//! A conflating slot, which transfers the latest of a series of values between two threads. Neither thread blocks.
//!
//! `pending_index` is the index of the cell that holds the undelivered value, if there is one. The thread that swaps
//! that index out owns the value. The sender writes another cell before it swaps, so an undelivered value can be taken
//! at any time. Three cells are sufficient: one is pending, the sender writes one, and a [`Claim`] still reads one.
//!
//! Putting a value into an empty slot creates a claim, which is queued as a task. The claim empties the slot *before*
//! its value is used, so a later value either is delivered by that claim, or creates the next claim.
//!
//! A claim can have a [`Proxy`] in each of several other lanes. Claims have sequence numbers, so that among a claim and
//! its proxies only the first to call `take_value` receives a value.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::os::copy_by_words;
use crate::primitives::{AtomicBool, AtomicU32, AtomicU64, UnsafeCell, debug_assert_outside_loom};

const CELL_COUNT: usize = 3;
/// The cell index that refers to no cell.
const NO_CELL: u32 = CELL_COUNT as u32;

/// The fields are in this order so that a small value shares a cache line with `pending_index`.
#[repr(C)]
struct Slot<T, L> {
    pending_index: AtomicU32,
    /// The sequence number of the next claim that may take a value.
    next_claim_number: AtomicU64,
    is_allocated: [AtomicBool; CELL_COUNT],
    cells: [UnsafeCell<MaybeUninit<T>>; CELL_COUNT],
    label: L,
}

// SAFETY: a value is never shared. It is only moved in and moved out, each time by the thread that owns its cell.
unsafe impl<T: Send, L: Sync> Sync for Slot<T, L> {}

impl<T, L> Slot<T, L> {
    /// Moves the value out of the cell at `index`.
    ///
    /// # Safety
    /// The caller has either written the cell without publishing `index`, or swapped `index` out of `pending_index`.
    #[inline(always)]
    unsafe fn read_cell(&self, index: u32) -> T {
        debug_assert!(index < NO_CELL, "cell index {index} is out of range");
        debug_assert_outside_loom!(self.is_allocated[index as usize].load(Relaxed), "cell {index} is not allocated");
        debug_assert_outside_loom!(self.pending_index.load(Relaxed) != index, "cell {index} is still pending");
        // SAFETY: the caller owns the cell, and it is initialised.
        self.cells[index as usize].with(|cell| unsafe { (*cell).assume_init_read() })
    }

    /// Takes the pending value. Returns `None` if the claim with `claim_number`, or a proxy of it, has already done so.
    #[inline(always)]
    fn take_pending_value(&self, claim_number: u64) -> Option<T> {
        // Relaxed: this only selects one among a claim and its proxies. The swap below orders it before the next claim.
        self.next_claim_number.compare_exchange(claim_number, claim_number + 1, Relaxed, Relaxed).ok()?;
        // Acquire: pairs with the Release in `Sender::put` or `Sender::replace`. Release: pairs with the Acquire in the
        // next `Sender::put`, after which the sender sees that the previous claim's cell is free.
        let index = self.pending_index.swap(NO_CELL, AcqRel);
        // SAFETY: a claim is created only when a cell becomes pending, and `index` has just been swapped out.
        let value = unsafe { self.read_cell(index) };
        // Release: pairs with the Acquire in `Sender::allocate_cell`, after which the sender overwrites the cell.
        self.is_allocated[index as usize].store(false, Release);
        Some(value)
    }
}

/// The only sender of a slot. The slot also has a label of type `L`, which both threads can read.
pub(crate) struct Sender<T, L> {
    slot: Arc<Slot<T, L>>,
    /// The cell that this sender published last, or `NO_CELL` once it has seen that the value was taken.
    published_index: u32,
    /// An empty cell that this sender owns, or `NO_CELL`.
    spare_index: u32,
    claim_count: u64,
}

/// A token that must take the slot's value exactly once. Dropping it drops the value.
pub(crate) struct Claim<T, L>(Proxy<T, L>);

/// A token that can take the slot's value instead of its claim. Dropping it has no effect on the slot.
pub(crate) struct Proxy<T, L> {
    slot: Arc<Slot<T, L>>,
    claim_number: u64,
}

impl<T, L> Sender<T, L> {
    pub fn new(label: L) -> Self {
        let slot = Arc::new(Slot {
            pending_index: AtomicU32::new(NO_CELL),
            next_claim_number: AtomicU64::new(1),
            is_allocated: Default::default(),
            cells: std::array::from_fn(|_| UnsafeCell::new(MaybeUninit::uninit())),
            label,
        });
        Self { slot, published_index: NO_CELL, spare_index: NO_CELL, claim_count: 0 }
    }

    /// Marks a free cell as allocated, and returns its index.
    fn allocate_cell(&self) -> u32 {
        // Acquire: pairs with the Release in `Slot::take_pending_value`.
        let free_index = self.slot.is_allocated.iter().position(|is_allocated| !is_allocated.load(Acquire));
        let index = free_index.expect("a cell must be free, because one thread at a time takes a slot's values");
        // Relaxed: only this sender depends on the flag, and a swap of `pending_index` precedes its clearing.
        self.slot.is_allocated[index].store(true, Relaxed);
        index as u32
    }

    /// Writes `value` to the spare cell, and returns that cell's index.
    #[inline(always)]
    fn write_spare_cell(&mut self, value: T) -> u32 {
        if self.spare_index == NO_CELL {
            self.spare_index = self.allocate_cell();
        }
        let spare_cell = &self.slot.cells[self.spare_index as usize];
        let value = copy_by_words(value);
        // SAFETY: this sender owns the spare cell, and it is empty.
        spare_cell.with_mut(|cell| unsafe { cell.cast::<T>().write(value) });
        self.spare_index
    }

    /// Replaces the pending value with `value`, and returns the former. Returns `Err(value)` if no value is pending.
    #[inline(always)]
    pub fn replace(&mut self, value: T) -> Result<T, T> {
        if self.published_index == NO_CELL {
            return Err(value);
        }
        let new_index = self.write_spare_cell(value);
        let old_index = self.published_index;
        // Release: pairs with the Acquire in `Slot::take_pending_value`. No Acquire is needed, because this sender
        // wrote the cell that it reads below.
        let is_replaced = self.slot.pending_index.compare_exchange(old_index, new_index, Release, Relaxed).is_ok();
        if is_replaced {
            self.published_index = new_index;
            self.spare_index = old_index;
        } else {
            self.published_index = NO_CELL;
        }
        // SAFETY: `spare_index` is either `old_index`, which was swapped out, or `new_index`, which was not published.
        let value = unsafe { self.slot.read_cell(self.spare_index) };
        if is_replaced { Ok(value) } else { Err(value) }
    }

    /// Returns whether no value is pending. An empty slot remains empty until the next `put`.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        // Relaxed: only this sender makes a cell pending.
        self.slot.pending_index.load(Relaxed) == NO_CELL
    }

    /// Makes `value` pending, and returns the claim that must take it.
    ///
    /// # Panics
    /// If the slot is not empty. It is empty after `replace` has failed.
    #[inline(always)]
    pub fn put(&mut self, value: T) -> Claim<T, L> {
        assert!(self.is_empty(), "`put` requires an empty slot, but a value is pending");
        self.published_index = self.write_spare_cell(value);
        self.spare_index = NO_CELL;
        // AcqRel: pairs with the swap in `Slot::take_pending_value`, in both directions.
        self.slot.pending_index.swap(self.published_index, AcqRel);
        self.claim_count += 1;
        Claim(self.make_proxy())
    }

    /// Returns a proxy of the latest claim.
    #[inline(always)]
    pub fn make_proxy(&self) -> Proxy<T, L> {
        Proxy { slot: Arc::clone(&self.slot), claim_number: self.claim_count }
    }
}

impl<T, L> Proxy<T, L> {
    /// Calls `receive` with the pending value and the label. Returns `None` if the claim's value was already taken.
    #[inline(always)]
    pub fn take_value<R>(self, receive: impl FnOnce(T, &L) -> R) -> Option<R> {
        let value = self.slot.take_pending_value(self.claim_number)?;
        Some(receive(value, &self.slot.label))
    }
}

impl<T, L> Claim<T, L> {
    /// Calls `receive` with the pending value and the label. Returns `None` if a proxy has already taken the value.
    #[inline(always)]
    pub fn take_value<R>(self, receive: impl FnOnce(T, &L) -> R) -> Option<R> {
        let claim = ManuallyDrop::new(self);
        // SAFETY: the only field is moved out once, and `ManuallyDrop` prevents the claim's `drop` from running.
        let proxy = unsafe { std::ptr::read(&claim.0) };
        proxy.take_value(receive)
    }
}

impl<T, L> Drop for Claim<T, L> {
    fn drop(&mut self) {
        let _undelivered_value = self.0.slot.take_pending_value(self.0.claim_number);
    }
}
