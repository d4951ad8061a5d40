//! The format of a task in a lane, and the type-erased operations on it.
//!
//! ```text
//! | header | 0 to 2 stamp words | task, or a box of it | slice length | slice bytes |
//!                               ^ payload              '- only if `Task::TAKES_BYTES` -'
//! ```

use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Waker;

use super::header::Header;
use super::reader::{PrefetchCursor, RawReader};
use super::stamp::StampLayout;
use crate::health::Health;
use crate::metrics::{Counter, Meter};
use crate::os::Ticks;
use crate::sync::Doorbell;
use crate::task::{Hop, Payload, StartCheck, Task, TaskName, Word, count_words};

/// A larger task is boxed, unless the lane has enough spare capacity to store it inline.
pub(super) const MAX_INLINE_BYTES: usize = 512;
/// The value of `INLINE_BYTES` that stores a task of any size inline.
pub(super) const NEVER_BOXED: usize = usize::MAX;

/// Returns the length of the longest slice that fits with a `T` in a block of `block_bytes`, under any stamp layout.
#[inline(always)]
pub(super) fn compute_max_slice_bytes<S, T: Task<S>>(block_bytes: usize) -> usize {
    // The additional word is the header that follows the record.
    let word_count = Record::<S, T>::WORD_COUNTS[StampLayout::TicketAndTime as usize] + 1;
    block_bytes.saturating_sub(word_count * size_of::<Word>())
}

type LookAheadFn = unsafe fn(&mut PrefetchCursor, Hop, StampLayout, *mut ()) -> bool;

/// The size of one type of task, and its operations. Each function is the [`Record`] method of the same name, and each
/// `*mut ()` parameter is the stripe's state. The alignment leaves the low bits of a pointer free for a header's tags.
#[repr(align(8))]
pub(super) struct VTable {
    /// The length of a record without its slice, indexed by `StampLayout`.
    pub word_counts: [usize; 3],
    /// Whether the task has no slice, look-ahead hint or start check.
    pub is_plain: bool,
    takes_bytes: bool,
    pub run_task: unsafe fn(*const Word, *mut ()),
    pub run_bare_series: unsafe fn(&mut RawReader, &Doorbell, &Counter, *mut ()),
    pub run_timed_series: unsafe fn(&mut RawReader, &Doorbell, &Meter<'_>, *mut (), Ticks) -> Ticks,
    /// `None` if the task has no look-ahead hint.
    pub look_ahead: Option<LookAheadFn>,
    /// `None` if the task has no start check. The second parameter is a `*mut StartCheck<S>`.
    pub check_start: Option<unsafe fn(*mut Word, *mut ())>,
    pub drop_task: unsafe fn(*const Word),
    pub notify_poisoned: unsafe fn(*mut Word, &Arc<Health>) -> Option<Waker>,
    /// `None` unless the task is a delayed task.
    pub read_deadline: Option<unsafe fn(*mut Word) -> u64>,
    pub name: TaskName,
}

impl VTable {
    /// Returns the length of `record` in words, including its slice.
    ///
    /// # Safety
    /// `record` is a published record with this vtable and the stamp layout `layout`.
    #[inline(always)]
    pub unsafe fn read_word_count(&self, record: *const Word, layout: StampLayout) -> usize {
        debug_assert!(Word::is_valid_address(record));
        let fixed_word_count = self.word_counts[layout as usize];
        let slice_word_count = if self.takes_bytes {
            // SAFETY: a record with a slice is not padded, so `Record::write_bytes` wrote the slice's length to the
            // last of its fixed words.
            count_words(unsafe { record.add(fixed_word_count - 1).cast::<usize>().read() })
        } else {
            0
        };
        fixed_word_count + slice_word_count
    }
}

/// The operations on records whose task is a `T`. A task of more than `INLINE_BYTES` is boxed.
pub(super) struct Record<S, T, const INLINE_BYTES: usize = MAX_INLINE_BYTES>(PhantomData<fn(&mut S, T)>);

impl<S, T: Task<S>, const INLINE_BYTES: usize> Record<S, T, INLINE_BYTES> {
    const TASK_WORD_COUNT: usize = Payload::<T, INLINE_BYTES>::WORD_COUNT;

    /// The length of a record without its slice, indexed by `StampLayout`.
    pub const WORD_COUNTS: [usize; 3] =
        [Self::count_fixed_words(0), Self::count_fixed_words(1), Self::count_fixed_words(2)];

    pub const VTABLE: &'static VTable = &VTable {
        word_counts: Self::WORD_COUNTS,
        is_plain: !T::TAKES_BYTES && !T::LOOKS_AHEAD && !T::HAS_START_CHECK,
        check_start: if T::HAS_START_CHECK { Some(Self::check_start) } else { None },
        takes_bytes: T::TAKES_BYTES,
        look_ahead: if T::LOOKS_AHEAD { Some(Self::look_ahead) } else { None },
        run_task: Self::run_task,
        run_bare_series: Self::run_bare_series,
        run_timed_series: Self::run_timed_series,
        drop_task: Self::drop_task,
        notify_poisoned: Self::notify_poisoned,
        read_deadline: if T::IS_DELAYED { Some(Self::read_deadline) } else { None },
        name: T::NAME,
    };

    /// Small records are padded to a power of two, so that none in a series of them straddles two cache lines.
    const fn count_fixed_words(stamp_word_count: usize) -> usize {
        match 1 + stamp_word_count + Self::TASK_WORD_COUNT {
            word_count if T::TAKES_BYTES => word_count + 1,
            word_count @ ..=8 => word_count.next_power_of_two(),
            word_count => word_count,
        }
    }

    /// Returns the length in words of a record whose slice is `bytes`.
    #[inline(always)]
    pub fn count_total_words(layout: StampLayout, bytes: &[u8]) -> usize {
        Self::WORD_COUNTS[layout as usize] + if T::TAKES_BYTES { count_words(bytes.len()) } else { 0 }
    }

    /// # Safety
    /// `payload` is the payload of an unpublished record that has the length in `WORD_COUNTS` or more, and no other
    /// thread is accessing it.
    #[inline(always)]
    pub unsafe fn write_task(payload: *mut Word, task: T) {
        debug_assert!(Word::is_valid_address(payload));
        #[cfg(striped_loom)]
        crate::models::shims::track_payload_write(payload.addr());
        // SAFETY: `WORD_COUNTS` includes the `Payload::WORD_COUNT` words that this writes.
        unsafe { Payload::<T, INLINE_BYTES>::write(payload, task) }
    }

    /// Writes the length and the contents of `bytes` after the task, if `T` takes a slice.
    ///
    /// # Safety
    /// As for [`Self::write_task`], and the record has the length that `count_total_words` returns for `bytes`.
    #[inline(always)]
    pub unsafe fn write_bytes(payload: *mut Word, bytes: &[u8]) {
        debug_assert!(Word::is_valid_address(payload));
        if T::TAKES_BYTES {
            // SAFETY: the record has space for the length and the contents. `bytes` cannot overlap the record, because
            // only the slices of published records are ever borrowed.
            unsafe {
                let length_word = payload.add(Self::TASK_WORD_COUNT);
                length_word.cast::<usize>().write(bytes.len());
                let contents = payload.add(Self::TASK_WORD_COUNT + 1).cast::<u8>();
                contents.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
        }
    }

    /// Moves the task out of its record.
    ///
    /// # Safety
    /// [`Self::write_task`] initialised `payload`, and the task has not been taken since.
    #[inline(always)]
    unsafe fn take_task(payload: *const Word) -> T {
        debug_assert!(Word::is_valid_address(payload));
        #[cfg(striped_loom)]
        crate::models::shims::track_payload_read(payload.addr());
        // SAFETY: `write_task` stored a `Payload` of this type, and the caller guarantees that it is still there.
        unsafe { Payload::<T, INLINE_BYTES>::take(payload) }
    }

    /// Returns the record's slice, which is empty if `T` takes none.
    ///
    /// # Safety
    /// [`Self::write_bytes`] initialised `payload`, and the reader does not release its block during `'a`.
    #[inline(always)]
    unsafe fn get_bytes<'a>(payload: *const Word) -> &'a [u8] {
        debug_assert!(Word::is_valid_address(payload));
        if !T::TAKES_BYTES {
            return &[];
        }
        // SAFETY: `write_bytes` stored the length and the contents at these offsets. The writer does not modify them
        // until the reader has released the block.
        unsafe {
            let length_word = payload.add(Self::TASK_WORD_COUNT);
            std::slice::from_raw_parts(length_word.add(1).cast(), length_word.cast::<usize>().read())
        }
    }

    /// Calls `visit` with the task, and leaves the task in its record.
    ///
    /// # Safety
    /// As for [`Self::take_task`], and nothing else accesses the task during the call.
    #[inline(always)]
    unsafe fn with_task<R>(payload: *mut Word, visit: impl FnOnce(&mut T) -> R) -> R {
        debug_assert!(Word::is_valid_address(payload));
        // SAFETY: the caller guarantees that the task is initialised and that this access is exclusive.
        unsafe { Payload::<T, INLINE_BYTES>::with_mut(payload, visit) }
    }

    /// Moves the task out of its record, and runs it.
    ///
    /// # Safety
    /// As for [`Self::take_task`] and [`Self::get_bytes`], and `state` was derived from a `&mut S`.
    #[inline(always)]
    unsafe fn run_task(payload: *const Word, state: *mut ()) {
        debug_assert!(Self::is_valid_state_address(state));
        // SAFETY: the caller guarantees that the task is initialised and that `state` is an exclusive `S`. The
        // signature of `run_with_bytes` prevents the task from keeping the slice after the call.
        unsafe {
            let task = Self::take_task(payload);
            let state = &mut *state.cast::<S>();
            if T::TAKES_BYTES {
                task.run_with_bytes(state, Self::get_bytes(payload));
            } else {
                task.run(state);
            }
        }
    }

    /// Runs the record at the cursor of `reader`, and the consecutive records of the same type, with static dispatch.
    ///
    /// # Safety
    /// The cursor is at a published record of this type with the layout `StampLayout::Bare`, and `state` was derived
    /// from a `&mut S`.
    unsafe fn run_bare_series(reader: &mut RawReader, doorbell: &Doorbell, completed: &Counter, state: *mut ()) {
        // SAFETY: the caller guarantees the type of the first record. `run_bare_records` continues only to
        // records with the same header, and passes each payload once.
        unsafe {
            debug_assert!(Self::may_have_this_type(reader.get_cursor()));
            let read_word_count = |record| Self::VTABLE.read_word_count(record, StampLayout::Bare);
            let run_task = |payload| Self::run_task(payload, state);
            reader.run_bare_records(read_word_count, doorbell, completed, run_task);
        }
    }

    /// Like [`Self::run_bare_series`], for a lane whose tasks are all timed. See [`RawReader::run_timed_records`].
    ///
    /// # Safety
    /// The cursor is at a published record of this type in a lane whose tasks are all timed, and `state` was
    /// derived from a `&mut S`.
    unsafe fn run_timed_series(
        reader: &mut RawReader,
        doorbell: &Doorbell,
        meter: &Meter<'_>,
        state: *mut (),
        started_at: Ticks,
    ) -> Ticks {
        // SAFETY: as in `run_bare_series`.
        unsafe {
            debug_assert!(Self::may_have_this_type(reader.get_cursor()));
            reader
                .run_timed_records(Self::VTABLE, doorbell, meter, started_at, |payload| Self::run_task(payload, state))
        }
    }

    /// Runs the look-ahead hints of the next record of `cursor`, and of the consecutive records of the same type.
    /// Returns whether any hint was useful.
    ///
    /// # Safety
    /// The next record is a published, unread record of this type with the stamp layout `layout`, and `state` was
    /// derived from a `&mut S`.
    unsafe fn look_ahead(cursor: &mut PrefetchCursor, hop: Hop, layout: StampLayout, state: *mut ()) -> bool {
        debug_assert!(Self::is_valid_state_address(state));
        // SAFETY: the caller guarantees the type of the first record, and `visit_consecutive_records` continues only to
        // records with the same header. They are unread, so their tasks are initialised and their blocks are allocated.
        unsafe {
            debug_assert!(Self::may_have_this_type(cursor.get_next_record()));
            let run_hint = |record: *mut Word| {
                let payload = record.add(1 + layout as usize);
                Self::with_task(payload, |task| task.look_ahead(&*state.cast::<S>(), Self::get_bytes(payload), hop))
            };
            cursor.visit_consecutive_records(|record| Self::VTABLE.read_word_count(record, layout), run_hint)
        }
    }

    /// # Safety
    /// As for [`Self::take_task`].
    unsafe fn drop_task(payload: *const Word) {
        // SAFETY: the caller guarantees that the task is initialised and has not been taken.
        drop(unsafe { Self::take_task(payload) });
    }

    /// Stores the result of [`Task::check_start`] in `result`, and leaves the task in its record.
    ///
    /// # Safety
    /// As for [`Self::with_task`], and `result` was derived from a `&mut StartCheck<S>`.
    unsafe fn check_start(payload: *mut Word, result: *mut ()) {
        // SAFETY: the caller guarantees both that the access to the task is exclusive, and the type of `result`.
        unsafe { *result.cast::<StartCheck<S>>() = Self::with_task(payload, T::check_start) };
    }

    /// Calls [`Task::notify_poisoned`] if the task is awaited, and leaves the task in its record.
    ///
    /// # Safety
    /// As for [`Self::with_task`].
    unsafe fn notify_poisoned(payload: *mut Word, health: &Arc<Health>) -> Option<Waker> {
        if !T::IS_AWAITED {
            return None;
        }
        // SAFETY: the caller guarantees that the task is initialised and that this access is exclusive.
        unsafe { Self::with_task(payload, |task| task.notify_poisoned(health)) }
    }

    /// Returns the deadline of a delayed task, and leaves the task in its record.
    ///
    /// # Safety
    /// As for [`Self::with_task`].
    unsafe fn read_deadline(payload: *mut Word) -> u64 {
        // SAFETY: the caller guarantees that the task is initialised and that this access is exclusive.
        unsafe { Self::with_task(payload, |task| task.get_deadline()) }
    }

    fn is_valid_state_address(state: *mut ()) -> bool {
        !state.is_null() && state.cast::<S>().is_aligned()
    }

    /// For debug assertions: returns `false` if the header of `record` is not that of a `T`. It compares the contents
    /// of the vtables, because the compiler may emit one constant at several addresses.
    ///
    /// # Safety
    /// As for [`Header::load`].
    unsafe fn may_have_this_type(record: *mut Word) -> bool {
        if cfg!(striped_loom) {
            // An additional atomic load would change the model.
            return true;
        }
        // SAFETY: the caller guarantees that `record` is the address of a header.
        let header = unsafe { Header::load(record) };
        if !header.is_task() {
            return false;
        }
        // SAFETY: the header is neither empty nor an end-of-block marker.
        let vtable = unsafe { header.get_vtable() };
        vtable.word_counts == Self::WORD_COUNTS && vtable.name.get_closure_id() == T::NAME.get_closure_id()
    }
}
