//! The tasks that a stripe may not simply run when it reaches them: withdrawn tasks, and parts of multi-key tasks.

use super::{Reader, TimeSlice};
use crate::lane::header::Header;
use crate::lane::stamp::{StampLayout, decode_submit_time};
use crate::os::Ticks;
use crate::sync::Signals;
use crate::task::{StartCheck, StripeParticipant, TaskName};

/// A stripe's part of a multi-key task. Its record has left the lane, but counts as unfinished until
/// [`Reader::finish_interrupted_task`].
pub(crate) struct Barrier<S> {
    pub participant: StripeParticipant<S>,
    pub name: &'static TaskName,
    /// `None` if the task is not timed.
    pub submitted_at: Option<Ticks>,
    pub is_warm_up: bool,
}

impl<S> Reader<S> {
    /// Makes the start check of the next task, and returns whether that task must run. Otherwise it has left the lane,
    /// and the caller must stop.
    ///
    /// # Safety
    /// `header` is that of the published record at the cursor, whose task has not been taken.
    #[inline(never)]
    pub(super) unsafe fn check_start(&mut self, header: Header, slice: &TimeSlice<'_>) -> bool {
        debug_assert!(header.is_task());
        let raw = &mut self.raw;
        let mut result = StartCheck::<S>::Run;
        // SAFETY: the caller guarantees that the record is published and unread. One `LaneFactory<S>` created both ends
        // of the lane, so the task's result has the type of `result`. The last stamp word is the time word.
        let (name, time_word) = unsafe {
            let vtable = header.get_vtable();
            let last_stamp_word = raw.cursor.add(raw.layout as usize);
            if let Some(check_start) = vtable.check_start {
                check_start(last_stamp_word.add(1), (&raw mut result).cast());
            }
            let has_stamp = raw.layout != StampLayout::Bare;
            (&vtable.name, has_stamp.then(|| last_stamp_word.cast::<u64>().read()))
        };
        match result {
            StartCheck::Run => return true,
            StartCheck::Cancel => {
                // The destructor cannot access the state, so its panic must not poison the stripe.
                (slice.panic_guard)(&mut || _ = slice.meter.run_hook(name, || raw.drop_next_task()));
                slice.meter.counters.cancelled_tasks.increment();
                raw.finish_task();
            }
            StartCheck::Join(participant) => {
                let submitted_at = time_word.and_then(decode_submit_time);
                self.barrier = Some(Barrier { participant, name, submitted_at, is_warm_up: header.is_warm_up() });
                slice.doorbell.notify(Signals::BARRIER);
                (slice.panic_guard)(&mut || _ = raw.drop_next_task());
            }
        }
        false
    }

    /// Marks the lane's barrier as its running task, so that a panic is attributed to it.
    pub fn start_barrier_task(&mut self) {
        self.raw.set_in_task(true);
    }
}
