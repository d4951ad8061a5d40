//! A bounded ring whose slots are reserved in order, filled in any order by any threads, and read in order.
//!
//! The writer reserves a *position*, and gets its [`Promise`]. A slot's state has the parity of the lap in which it was
//! last filled, so the reader does not write to a slot that it takes a value from. A promise publishes its value with one
//! compare-and-swap, which fails only if a flag is set:
//!
//! | flag | set by | the promise must |
//! | --- | --- | --- |
//! | `WAITING` | the reader, after it has registered a waker | wake the reader |
//! | `NOTIFIED` | the promise, to tell the reader that the value is delayed | do nothing more |
//! | `ABANDONED` | the endpoint that is dropped last | drop the value, and release a reference to the ring |
//!
//! A promise has no reference count of its own. The endpoints keep the ring alive, and the last of them leaves one
//! reference for each promise that is still pending.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::task::{Poll, Waker};

use atomic_waker::AtomicWaker;
use crossbeam_utils::CachePadded;

use crate::os::{prefetch_for_read, prefetch_for_write};
use crate::primitives::{AtomicU32, AtomicU64, UnsafeCell};
use crate::warm_up;

const LAP_PARITY: u32 = 1 << 0;
const WAITING: u32 = 1 << 1;
const NOTIFIED: u32 = 1 << 2;
const ABANDONED: u32 = 1 << 3;

/// In `Ring::read_word`: the writer has registered a waker. The other bits hold the reader's position.
const WRITER_WAITING: u64 = 1;
const POSITION_SHIFT: u32 = 1;

const WRITER_DROPPED: u32 = 1 << 0;
const READER_DROPPED: u32 = 1 << 1;

const NO_POSITION: u64 = u64::MAX;

/// How many positions ahead a slot is prefetched, so that its cache line arrives from another core in time.
const PREFETCH_POSITIONS: u64 = 8;

/// Slots share no cache line, because different threads fill adjacent ones.
#[repr(align(64))]
struct Slot<T> {
    state: AtomicU32,
    /// `None` if the promise was dropped.
    value: UnsafeCell<MaybeUninit<Option<T>>>,
}

/// The fields that the writer accesses for each position. Relaxed throughout, unless a comment says otherwise: a promise
/// is returned on the writer's side, before the writer is used again.
struct WriterFields {
    /// The position after the latest reserved one.
    end_position: AtomicU64,
    /// The position whose promise was returned, if it has not been reserved again.
    returned_position: AtomicU64,
    /// The position whose promise is returned if it is dropped.
    revoked_position: AtomicU64,
}

struct Ring<T> {
    /// The length is a power of two.
    slots: Box<[Slot<T>]>,
    /// The writer's tag for each slot. Relaxed: the reader uses a tag only for diagnosis.
    tags: Box<[AtomicU32]>,
    dropped_endpoints: AtomicU32,
    reader_waker: AtomicWaker,
    writer_waker: AtomicWaker,
    writer_fields: CachePadded<WriterFields>,
    read_word: CachePadded<AtomicU64>,
}

// SAFETY: the protocol gives one thread at a time access to a slot's value, and the other fields are `Sync`.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    #[inline(always)]
    fn get_index(&self, position: u64) -> usize {
        position as usize & (self.slots.len() - 1)
    }

    #[inline(always)]
    fn get_slot(&self, position: u64) -> &Slot<T> {
        &self.slots[self.get_index(position)]
    }

    fn get_tag(&self, position: u64) -> u32 {
        self.tags[self.get_index(position)].load(Relaxed)
    }

    /// Returns the state that the slot of `position` has once it is filled.
    #[inline(always)]
    fn get_filled_state(&self, position: u64) -> u32 {
        u32::from(position & self.slots.len() as u64 == 0)
    }

    /// Returns the position after the last one that has a promise or a value.
    fn get_end_position(&self) -> u64 {
        let fields = &self.writer_fields;
        let end_position = fields.end_position.load(Relaxed);
        if fields.returned_position.load(Relaxed).checked_add(1) == Some(end_position) {
            end_position - 1
        } else {
            end_position
        }
    }

    fn is_dropped(&self, endpoint: u32) -> bool {
        // Acquire: pairs with the Release in `drop_endpoint`, after which that endpoint's position is final.
        self.dropped_endpoints.load(Acquire) & endpoint != 0
    }

    fn drop_endpoint(self: &Arc<Self>, endpoint: u32, other_waker: &AtomicWaker) {
        // AcqRel: pairs with itself and with `is_dropped`.
        if self.dropped_endpoints.fetch_or(endpoint, AcqRel) == 0 {
            other_waker.wake();
            return;
        }
        // The values are dropped last, so that a panic in a destructor leaves no slot unmarked.
        let mut values = Vec::new();
        for position in self.read_word.load(Relaxed) >> POSITION_SHIFT..self.get_end_position() {
            let slot = self.get_slot(position);
            let reference = Arc::clone(self);
            // AcqRel: pairs with the updates in `Promise::publish`. Either this thread sees the value, or the promise
            // sees the flag and the reference.
            if slot.state.fetch_or(ABANDONED, AcqRel) & LAP_PARITY == self.get_filled_state(position) {
                // SAFETY: the slot is filled, and the reader has been dropped without taking its value.
                values.push(unsafe { slot.take_value() });
            } else {
                std::mem::forget(reference);
            }
        }
    }
}

impl<T> Slot<T> {
    /// # Safety
    /// The slot is filled, and no other thread accesses or has taken its value.
    #[inline(always)]
    unsafe fn take_value(&self) -> Option<T> {
        // SAFETY: the caller guarantees that the value is initialised, and that this is its only use.
        self.value.with_mut(|value| unsafe { (*value).assume_init_read() })
    }
}

/// Returns the endpoints of a ring of `capacity` slots.
///
/// # Panics
/// If `capacity` is not a power of two.
pub(crate) fn create_ring<T>(capacity: usize) -> (Writer<T>, Reader<T>) {
    assert!(capacity.is_power_of_two());
    let make_slot = |_| Slot { state: AtomicU32::new(0), value: UnsafeCell::new(MaybeUninit::uninit()) };
    let ring = Arc::new(Ring {
        slots: (0..capacity).map(make_slot).collect(),
        tags: (0..capacity).map(|_| AtomicU32::new(0)).collect(),
        dropped_endpoints: AtomicU32::new(0),
        reader_waker: AtomicWaker::new(),
        writer_waker: AtomicWaker::new(),
        writer_fields: CachePadded::new(WriterFields {
            end_position: AtomicU64::new(0),
            returned_position: AtomicU64::new(NO_POSITION),
            revoked_position: AtomicU64::new(NO_POSITION),
        }),
        read_word: CachePadded::default(),
    });
    (Writer { ring: Arc::clone(&ring), position: 0, limit: capacity as u64 }, Reader { ring, position: 0 })
}

pub(crate) struct Writer<T> {
    ring: Arc<Ring<T>>,
    /// The next position to reserve, unless the previous one has been returned.
    position: u64,
    /// The positions before this one are known to be free.
    limit: u64,
}

impl<T> Writer<T> {
    #[inline(always)]
    pub fn is_reader_dropped(&self) -> bool {
        self.ring.is_dropped(READER_DROPPED)
    }

    /// Returns whether a position is free. If not, `waker` is woken when one is, or when the reader is dropped.
    #[inline(always)]
    pub fn poll_capacity(&mut self, waker: Option<&Waker>) -> bool {
        let returned_position = &self.ring.writer_fields.returned_position;
        // Acquire: pairs with the Release in `Promise::return_position`.
        if returned_position.load(Acquire).checked_add(1) == Some(self.position) {
            returned_position.store(NO_POSITION, Relaxed);
            self.position -= 1;
            self.ring.writer_fields.end_position.store(self.position, Relaxed);
        }
        self.position < self.limit || self.reload_limit(waker)
    }

    #[inline(never)]
    fn reload_limit(&mut self, waker: Option<&Waker>) -> bool {
        let ring = &*self.ring;
        // Acquire, for both accesses: pairs with the Release in `Reader::poll_value`, after which the slots are free.
        let read_word = match waker {
            Some(waker) => {
                ring.writer_waker.register(waker);
                // Release: the reader that sees the flag also sees the waker.
                ring.read_word.fetch_or(WRITER_WAITING, AcqRel)
            }
            None => ring.read_word.load(Acquire),
        };
        self.limit = (read_word >> POSITION_SHIFT) + ring.slots.len() as u64;
        self.position < self.limit
    }

    /// Reserves the next position, and stores `tag` for [`Reader::get_next_tag`].
    ///
    /// # Panics
    /// If [`Self::poll_capacity`] has not found a free position.
    #[inline(always)]
    pub fn reserve(&mut self, tag: u32) -> Promise<T> {
        let position = self.position;
        assert!(position < self.limit, "the ring has no free position");
        let ring = &*self.ring;
        self.position = position + 1;
        ring.tags[ring.get_index(position)].store(tag, Relaxed);
        ring.writer_fields.end_position.store(self.position, Relaxed);
        // SAFETY: the pointer of an `Arc` is not null.
        Promise { ring: unsafe { NonNull::new_unchecked(Arc::as_ptr(&self.ring).cast_mut()) }, position }
    }

    /// Makes the drop of the latest promise act like [`Promise::return_position`]. That drop must follow on this thread.
    pub fn revoke_latest_promise(&self) {
        self.ring.writer_fields.revoked_position.store(self.position.wrapping_sub(1), Relaxed);
    }
}

impl<T> Drop for Writer<T> {
    fn drop(&mut self) {
        self.ring.drop_endpoint(WRITER_DROPPED, &self.ring.reader_waker);
    }
}

/// The right to fill one position. Dropping it fills the position with `None`.
pub(crate) struct Promise<T> {
    /// It comes from `Arc::as_ptr`, and is valid until the promise has filled or returned its position.
    ring: NonNull<Ring<T>>,
    position: u64,
}

// SAFETY: the ring is `Send` and `Sync`, and the promise may drop it or a value.
unsafe impl<T: Send> Send for Promise<T> {}

impl<T> Promise<T> {
    #[inline(always)]
    fn get_ring(&self) -> &Ring<T> {
        // SAFETY: see the field.
        unsafe { self.ring.as_ref() }
    }

    #[inline(always)]
    pub fn send(self, value: T) {
        // SAFETY: the promise is not dropped, so this is its last use.
        unsafe { ManuallyDrop::new(self).publish(Some(value)) };
    }

    /// Lets the writer reserve the position again. It must be the latest one, or the reader never passes it.
    pub fn return_position(self) {
        ManuallyDrop::new(self).mark_returned();
    }

    fn mark_returned(&self) {
        // SAFETY: the ring is alive, so it has a strong count. This reference keeps it alive until the store has returned.
        let ring = unsafe { self.clone_ring() };
        // Release: pairs with the Acquire in `Writer::poll_capacity`.
        ring.writer_fields.returned_position.store(self.position, Release);
    }

    /// # Safety
    /// The promise has not filled or returned its position.
    unsafe fn clone_ring(&self) -> Arc<Ring<T>> {
        // SAFETY: the pointer comes from an `Arc`, which an endpoint or the promise's own reference keeps alive.
        unsafe {
            Arc::increment_strong_count(self.ring.as_ptr());
            Arc::from_raw(self.ring.as_ptr())
        }
    }

    /// Makes [`Reader::is_next_notified`] return `true` at this position. The caller must wake the returned waker.
    pub fn notify(&mut self) -> Option<Waker> {
        let ring = self.get_ring();
        // AcqRel: pairs with the update and the load in `Reader`. Either the reader sees the flag, or this sees its waker.
        let state = ring.get_slot(self.position).state.fetch_or(NOTIFIED, AcqRel);
        if state & WAITING == 0 { None } else { ring.reader_waker.take() }
    }

    /// # Safety
    /// The promise is not used afterwards.
    #[inline(always)]
    unsafe fn publish(&self, value: Option<T>) {
        let ring = self.get_ring();
        let slot = ring.get_slot(self.position);
        let filled_state = ring.get_filled_state(self.position);
        prefetch_for_write(ring.get_slot(self.position + PREFETCH_POSITIONS));
        // SAFETY: the writer reserves a position only after the reader has taken the slot's previous value, and no thread
        // reads this one before the state has its parity.
        slot.value.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        // Release: pairs with the Acquire in `Reader::poll_value` and `Ring::drop_endpoint`. After a success, the ring
        // may be freed at any time.
        if slot.state.compare_exchange(filled_state ^ LAP_PARITY, filled_state, Release, Relaxed).is_err() {
            // SAFETY: the position is not filled yet.
            unsafe { self.publish_with_flags() };
        }
    }

    /// # Safety
    /// The promise has written its value, has not filled its position, and is not used afterwards.
    #[cold]
    unsafe fn publish_with_flags(&self) {
        // SAFETY: the caller guarantees it.
        let ring = unsafe { self.clone_ring() };
        let slot = ring.get_slot(self.position);
        // AcqRel: as in `publish`. It also acquires the waker, or the reference that comes with `ABANDONED`.
        let state = slot.state.swap(ring.get_filled_state(self.position), AcqRel);
        // A waker and an unread value are not part of the task, so their panic must not poison the stripe.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            if state & ABANDONED != 0 {
                // SAFETY: `drop_endpoint` has left the value and one reference to this promise.
                drop(unsafe { (Arc::from_raw(self.ring.as_ptr()), slot.take_value()) });
            } else if state & WAITING != 0
                && let Some(waker) = ring.reader_waker.take()
            {
                warm_up::wake_outside_warm_up(waker);
            }
        }));
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        let revoked_position = &self.get_ring().writer_fields.revoked_position;
        if revoked_position.load(Relaxed) == self.position {
            revoked_position.store(NO_POSITION, Relaxed);
            self.mark_returned();
        } else {
            // SAFETY: this is the promise's last use.
            unsafe { self.publish(None) };
        }
    }
}

pub(crate) struct Reader<T> {
    ring: Arc<Ring<T>>,
    position: u64,
}

impl<T> Reader<T> {
    /// Takes the next value, or the position's tag as an error if its promise was dropped. If it returns `Pending`,
    /// `waker` is woken when the value arrives, its promise notifies, or the writer is dropped.
    #[inline(always)]
    pub fn poll_value(&mut self, waker: Option<&Waker>) -> Poll<Result<T, u32>> {
        let ring = &*self.ring;
        let slot = ring.get_slot(self.position);
        let filled_state = ring.get_filled_state(self.position);
        // Acquire: pairs with the Release in `Promise::publish`.
        if slot.state.load(Acquire) & LAP_PARITY != filled_state {
            let Some(waker) = waker else { return Poll::Pending };
            ring.reader_waker.register(waker);
            // AcqRel: pairs with the updates in `Promise`. If the slot is filled, the flag remains until its next lap, in
            // which it causes one needless wake-up.
            if slot.state.fetch_or(WAITING, AcqRel) & LAP_PARITY != filled_state {
                return Poll::Pending;
            }
        }
        prefetch_for_read(ring.get_slot(self.position + PREFETCH_POSITIONS));
        // SAFETY: the slot is filled for this position, and the writer cannot reuse it before the update below.
        let value = unsafe { slot.take_value() }.ok_or_else(|| ring.get_tag(self.position));
        self.position += 1;
        // AcqRel: pairs with the accesses in `Writer::reload_limit`.
        if ring.read_word.swap(self.position << POSITION_SHIFT, AcqRel) & WRITER_WAITING != 0 {
            ring.writer_waker.wake();
        }
        Poll::Ready(value)
    }

    /// Returns whether the promise of the next position has notified, and has not filled it yet.
    #[inline(always)]
    pub fn is_next_notified(&self) -> bool {
        // Acquire: pairs with the update in `Promise::notify`.
        self.ring.get_slot(self.position).state.load(Acquire) & NOTIFIED != 0
    }

    /// Returns the tag of the next position, or `None` if it has not been reserved.
    pub fn get_next_tag(&self) -> Option<u32> {
        (self.position < self.ring.get_end_position()).then(|| self.ring.get_tag(self.position))
    }

    /// Returns whether the writer has been dropped, and every value has been taken.
    #[inline(always)]
    pub fn is_finished(&self) -> bool {
        self.ring.is_dropped(WRITER_DROPPED) && self.position == self.ring.get_end_position()
    }
}

impl<T> Drop for Reader<T> {
    fn drop(&mut self) {
        self.ring.drop_endpoint(READER_DROPPED, &self.ring.writer_waker);
    }
}
