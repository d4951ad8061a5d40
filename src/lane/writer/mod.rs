//! The producer's end of a lane. A submit has two steps:
//!
//! ```text
//! increment submitted_count   compiler fence   load the flags; if CLOSED is set, undo the increment
//! write and publish           compiler fence   load the flags; if NOTIFY is set, notify the doorbell
//! ```
//!
//! Neither step has a CPU fence or a read-modify-write. The count also shows that a submit is in progress. The thread
//! that closes the lane sets `CLOSED`, and then issues a barrier that makes every thread of the process fence. So
//! either the producer's load sees the flag, or the stripe sees the count and exits only after that task has run. Where
//! the kernel has no such barrier, `FENCE_TO_ADMIT` makes producers issue their own fence. `stripe::watch` has the
//! corresponding argument for `NOTIFY`.

mod admission;
mod tail;

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

pub(super) use tail::{AbandonedTail, LaneTail};

use super::header::Header;
use super::record::{MAX_INLINE_BYTES, NEVER_BOXED, Record};
use super::registry::LaneRegistry;
use super::ring::CACHE_LINE_WORDS;
use super::stamp::{Stamp, StampLayout, Stamper};
use super::status::{LaneStatus, flag};
use crate::admission::{AdmissionOptions, PushError};
use crate::os::{Ticks, fork, prefetch_ahead_for_write, prefetch_for_write};
use crate::primitives::fence;
use crate::task::{Task, Word};
use crate::warm_up::is_warming_up;

/// The prefetch distance for records of up to one cache line. It lets a line arrive from another core before it is
/// written.
const PREFETCH_WORDS: usize = 128;
/// The prefetch distance for longer records, as a number of records.
const PREFETCH_RECORDS: usize = 16;
/// A greater distance would take cache lines that the stripe has not read yet.
const MAX_PREFETCH_WORDS: usize = 1024;

/// The alignment prevents false sharing with other threads' data. All the fields that the fast path reads are in the
/// first cache line, because after an idle period each line is a cache miss.
#[repr(C, align(128))]
pub(crate) struct Writer<S> {
    /// The empty header at which the next record will be written. It is null until the lane is open.
    cursor: *mut Word,
    /// Equal to `limit` if records have no stamp, and otherwise null. One comparison then checks both the layout and
    /// the free space.
    bare_limit: *mut Word,
    /// Like `bare_limit`, for records whose stamp is a reading of the time-stamp counter.
    counter_limit: *mut Word,
    status: Arc<LaneStatus>,
    /// The first record of the open batch, or null.
    held_record: *mut Word,
    /// The header of the latest stamped record from the fast path, whose call site is therefore recorded.
    previous_header: Header,
    stamper: Stamper,
    registry: Arc<LaneRegistry>,
    /// The end of the space that the writer may use in the current block, or null if it has none.
    limit: *mut Word,
    /// Whether `push_fast_path` has counted a task that fits, and `push` must complete the submit.
    is_submit_counted: bool,
    /// When `keep_warm` is next due. It uses only the first writer of a producer or a thread.
    pub warm_up_due_at: Ticks,
    /// Identifies the thread whose handles use this writer. It is `None` for the writer of a `Producer`.
    owner_id: Option<usize>,
    /// `None` until the lane is open. Boxed, so that a writer's size is a power of two and indexing is a shift.
    tail: Option<Box<LaneTail>>,
    state: PhantomData<fn(&mut S)>,
}

const _: () = assert!(size_of::<Writer<()>>() == 128);

// SAFETY: the pointers are into the lane's memory or status, which any thread may access. Every task is `Send`.
unsafe impl<S> Send for Writer<S> {}

/// A task that is counted, but not yet written. It holds copies of the writer's fields that would otherwise be reloaded
/// after the compiler fence.
#[must_use]
struct AdmittedTask {
    record: *mut Word,
    status: *const LaneStatus,
}

impl<S> Writer<S> {
    pub(super) fn new(registry: Arc<LaneRegistry>, owner_id: Option<usize>) -> Self {
        Self {
            cursor: ptr::null_mut(),
            bare_limit: ptr::null_mut(),
            counter_limit: ptr::null_mut(),
            status: Arc::clone(&registry.placeholder_status),
            stamper: Stamper::new(registry.spec.timing, registry.spec.order, &registry.spec.clock),
            registry,
            limit: ptr::null_mut(),
            held_record: ptr::null_mut(),
            previous_header: Header::EMPTY,
            is_submit_counted: false,
            warm_up_due_at: Ticks::ZERO,
            owner_id,
            tail: None,
            state: PhantomData,
        }
    }

    fn set_limit(&mut self, limit: *mut Word) {
        self.limit = limit;
        self.bare_limit = if self.stamper.layout == StampLayout::Bare { limit } else { ptr::null_mut() };
        self.counter_limit = if self.stamper.uses_counter { limit } else { ptr::null_mut() };
    }

    /// The common case of [`Self::push`]: an inline record that fits, in a lane with no flag set. The record has a
    /// stamp from the time-stamp counter if `STAMPED` is `true`, and otherwise no stamp.
    ///
    /// In any other case it returns `task` as the error, and the caller must then call `push`. Without a stamp it
    /// makes only a tail call, so its caller does not have to save registers.
    #[inline(always)]
    #[track_caller]
    pub fn push_fast_path<T: Task<S>, const STAMPED: bool>(
        &mut self,
        task: T,
        bytes: &[u8],
        is_batch: bool,
    ) -> Result<(), T> {
        let layout = if STAMPED { StampLayout::Time } else { StampLayout::Bare };
        let limit = if STAMPED { self.counter_limit } else { self.bare_limit };
        if size_of::<T>() > MAX_INLINE_BYTES
            || !self.has_space_for(Record::<S, T>::count_total_words(layout, bytes), limit)
        {
            return Err(task);
        }
        let Some(admitted) = self.count_submit() else { return Err(task) };
        let stamp = if STAMPED {
            self.stamper.make_counter_stamp(|| &self.registry.sequencer, self.registry.spec.clock, admitted.record)
        } else {
            Stamp::default()
        };
        // SAFETY: the record fits before `limit`, which is non-null only if `layout` is the lane's layout.
        // `count_submit` has just returned `admitted`.
        unsafe { self.write_record::<T, MAX_INLINE_BYTES>(admitted, task, bytes, layout, stamp, is_batch) };
        let header = Header::from_vtable(Record::<S, T>::VTABLE);
        if STAMPED && self.previous_header != header {
            self.previous_header = header;
            const { &T::NAME }.record_call_site();
        }
        Ok(())
    }

    /// Returns an id that is unique among the lanes that currently hold tasks.
    pub fn get_lane_id(&self) -> usize {
        self.status.get_id()
    }

    pub fn get_submitted_count(&self) -> u64 {
        self.status.get_submitted_count()
    }

    pub fn has_backlog(&self) -> bool {
        self.status.count_unfinished() > 0
    }

    /// Returns the stamp for a task that will be passed to `push`, either now or after a wait. `may_change_writer` is
    /// `true` if the task may be pushed through another writer instead.
    #[inline]
    pub fn make_stamp(&mut self, may_change_writer: bool) -> Stamp {
        let may_use_new_lane = may_change_writer || self.tail.is_none();
        self.stamper.make_stamp(&self.registry.sequencer, self.registry.spec.clock, may_use_new_lane)
    }

    /// Pushes `task` to `writers[index]`, or returns it with the error. It never waits.
    ///
    /// The length of `bytes` must not exceed `LaneFactories::get_max_payload_bytes`. If `is_batch` is `true`, the
    /// stripe defers the task until [`Self::release_batch`] is called.
    #[inline(always)]
    pub fn push<T: Task<S>>(
        writers: &mut [Self],
        index: usize,
        task: T,
        bytes: &[u8],
        is_batch: bool,
        stamp: Stamp,
        options: AdmissionOptions<'_>,
    ) -> Result<(), (PushError, T)> {
        let writer = &mut writers[index];
        let layout = writer.stamper.layout;
        let is_large = size_of::<T>() > MAX_INLINE_BYTES;
        let unboxed_word_count = is_large.then_some(Record::<S, T, NEVER_BOXED>::count_total_words(layout, bytes));
        match writer.admit_task(Record::<S, T>::count_total_words(layout, bytes), unboxed_word_count, options) {
            Ok((admitted, is_unboxed)) if is_unboxed && is_large => {
                // SAFETY: `admit_task` has just returned `admitted`, with space for the unboxed record.
                unsafe { writer.write_record::<T, NEVER_BOXED>(admitted, task, bytes, layout, stamp, is_batch) };
            }
            Ok((admitted, _)) => {
                // SAFETY: `admit_task` has just returned `admitted`, with space for the record in its default format.
                unsafe { writer.write_record::<T, MAX_INLINE_BYTES>(admitted, task, bytes, layout, stamp, is_batch) };
            }
            Err(error) => {
                for writer in writers {
                    writer.release_after_rejection();
                }
                return Err((error, task));
            }
        }
        Ok(())
    }

    /// Returns whether a record of `word_count` words, and the header after it, fit between the cursor and `limit`.
    #[inline(always)]
    fn has_space_for(&self, word_count: usize, limit: *mut Word) -> bool {
        self.cursor.wrapping_add(word_count) < limit
    }

    /// Counts a task as submitted. If no flag is set, it returns `Some`, and the caller must call `write_record`.
    /// Otherwise the caller must continue with `admit_task`.
    #[inline(always)]
    fn count_submit(&mut self) -> Option<AdmittedTask> {
        let status = &*self.status;
        let admitted = AdmittedTask { record: self.cursor, status: Arc::as_ptr(&self.status) };
        // Release: pairs with the Acquire in `Reader::count_backlog`, after which every earlier submit is visible.
        status.submitted_count.store(status.get_submitted_count() + 1, Release);
        // Pairs with `barrier::fence_all_threads` in the closing thread. Either that thread sees this count, or the
        // load below sees `CLOSED`.
        compiler_fence(SeqCst);
        // Relaxed: the fence orders it. One comparison checks every flag, and the fork generation.
        if status.state.load(Relaxed) == fork::get_cached_generation() {
            return Some(admitted);
        }
        std::hint::cold_path();
        self.is_submit_counted = true;
        None
    }

    /// Writes and publishes the record, and notifies the stripe if necessary.
    ///
    /// # Safety
    /// This writer has just returned `admitted` from `count_submit` or `admit_task`. `layout` is the lane's stamp
    /// layout, and the record fits before `self.limit`.
    #[inline(always)]
    unsafe fn write_record<T: Task<S>, const INLINE_BYTES: usize>(
        &mut self,
        admitted: AdmittedTask,
        task: T,
        bytes: &[u8],
        layout: StampLayout,
        stamp: Stamp,
        is_batch: bool,
    ) {
        let AdmittedTask { record, status } = admitted;
        debug_assert!(record == self.cursor && status == Arc::as_ptr(&self.status));
        debug_assert_eq!(layout, self.stamper.layout);
        if T::IS_AWAITED {
            // The caller may wait for this task, so it must not be deferred by the caller's own open batch.
            self.release_batch();
        }
        let word_count = Record::<S, T, INLINE_BYTES>::count_total_words(layout, bytes);
        debug_assert!(self.has_space_for(word_count, self.limit));
        let mut header = Header::from_vtable(Record::<S, T, INLINE_BYTES>::VTABLE).with_warm_up_tag_if(is_warming_up());
        if is_batch && self.held_record.is_null() {
            std::hint::cold_path();
            header = header.with_held_tag();
            self.held_record = record;
            self.status.set_batch_open(true);
        }
        // SAFETY: the caller guarantees that the record and the next header are within the current block, which the
        // stripe cannot reclaim while the task is counted. The reader accesses nothing after the header at `record`
        // until that header is published.
        unsafe {
            let next_record = record.add(word_count);
            Header::clear(next_record);
            if layout == StampLayout::TicketAndTime {
                record.add(1).cast::<u64>().write(stamp.ticket);
            }
            if layout != StampLayout::Bare {
                record.add(layout as usize).cast::<u64>().write(stamp.time_word);
            }
            let payload = record.add(1 + layout as usize);
            Record::<S, T, INLINE_BYTES>::write_task(payload, task);
            Record::<S, T, INLINE_BYTES>::write_bytes(payload, bytes);
            header.publish(record);
            self.cursor = next_record;
        }
        if word_count <= CACHE_LINE_WORDS && !T::TAKES_BYTES {
            prefetch_ahead_for_write::<{ PREFETCH_WORDS * size_of::<Word>() }>(record.cast());
        } else {
            // Variable-length records must all use the same distance, or some cache lines would not be prefetched.
            let distance = if T::TAKES_BYTES { MAX_PREFETCH_WORDS } else { PREFETCH_RECORDS * word_count };
            let prefetch_start = record.wrapping_add(distance.min(MAX_PREFETCH_WORDS));
            for line_index in 0..word_count.div_ceil(CACHE_LINE_WORDS) {
                prefetch_for_write(prefetch_start.wrapping_add(CACHE_LINE_WORDS * line_index));
            }
        }
        // A caller or a deadline may depend on such a task, so it wakes its stripe even as a warm-up task.
        let always_wakes = T::IS_AWAITED || T::IS_DELAYED;
        // SAFETY: `status` is the pointer of `self.status`, which keeps the allocation alive.
        self.notify_stripe(unsafe { &*status }, always_wakes);
    }

    /// Releases the open batch and any prepared memory. Must be called on each of a caller's writers when one of them
    /// rejects a task: the stripe may be waiting for a held task, and other callers may be waiting for the memory.
    pub fn release_after_rejection(&mut self) {
        self.release_batch();
        if let Some(tail) = &mut self.tail {
            tail.ring.free_prepared_memory();
        }
    }

    /// Ends the open batch, if there is one, so that the stripe runs its tasks.
    #[inline]
    pub fn release_batch(&mut self) {
        let record = std::mem::replace(&mut self.held_record, ptr::null_mut());
        if !record.is_null() {
            // SAFETY: the record is still allocated and unmodified. `start_prepared_block` releases the batch before
            // the record's block is reused or can be freed as an extra block, the stripe frees no set while a batch is
            // open, and the reader never writes to a block. A reader that has already passed the record does not read
            // this header again.
            let header = unsafe {
                let header = Header::load(record);
                debug_assert!(header.is_held());
                header.without_held_tag().publish(record);
                header
            };
            self.status.set_batch_open(false);
            self.notify_stripe(&self.status, !header.is_warm_up());
        }
    }

    /// Ensures that the stripe will see the header that was just published. Unless `always_wakes`, a thread that
    /// is warming up leaves the stripe parked.
    #[inline(always)]
    fn notify_stripe(&self, status: &LaneStatus, always_wakes: bool) {
        // Either the stripe sees the header within its grace period, or the load below sees `NOTIFY`.
        compiler_fence(SeqCst);
        // Relaxed: the compiler fence and the grace period order it.
        if status.state.load(Relaxed) & (flag::NOTIFY | flag::FENCE_TO_WAKE) != 0 {
            self.notify_slow_path(always_wakes);
        }
    }

    #[cold]
    #[inline(never)]
    fn notify_slow_path(&self, always_wakes: bool) {
        if self.load_state_with_fence(flag::FENCE_TO_WAKE) & flag::NOTIFY == 0 {
            return;
        }
        if is_warming_up() && !always_wakes {
            self.registry.notify_of_warm_up();
        } else {
            self.registry.doorbell.notify(self.registry.spec.signal);
        }
    }

    /// Loads the lane's state, after a fence if `fence_flag` is set in it.
    fn load_state_with_fence(&self, fence_flag: u32) -> u32 {
        // Relaxed, for both loads: the fence, the closing thread's barrier, or the stripe's grace period orders them.
        if self.status.state.load(Relaxed) & fence_flag != 0 {
            // SeqCst: pairs with the fences in `barrier::try_fence_all_threads` and `Reader::enable_notifications`.
            fence(SeqCst);
        }
        self.status.state.load(Relaxed)
    }
}
