//! The flight recorder: a ring buffer of a worker's latest spans, which is overwritten until a trigger freezes it.
//!
//! At full throughput the buffer wraps in under a millisecond, so the worker that records a slow span sets the trigger
//! itself. Each worker checks the trigger before each write. A reader that has seen the trigger set therefore races
//! with at most one more write to each buffer. That write goes to the slot of the oldest span, which the reader skips.
//!
//! While the trigger is set, a worker keeps only its slowest span, in a separate slot. The interval that it did not
//! record is marked as a gap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam_utils::atomic::AtomicCell;

use super::counters::Counter;
use super::history::{Activity, Span};
use crate::os::{Ticks, TicksCell};
use crate::task::TaskName;

const SLOT_COUNT: usize = 1 << 14;
/// An activity is encoded as its index in this array.
const ACTIVITIES: [Activity; 5] = [Activity::Task, Activity::Hook, Activity::Park, Activity::Wait, Activity::Gap];
const TIMESTAMP_BITS: u32 = 61;
const GAP_NAME: &TaskName = &TaskName::new("not recorded");

/// The freeze flag and latency threshold that all recorders of an executor share.
#[repr(align(128))]
pub(crate) struct FreezeTrigger {
    is_frozen: AtomicBool,
    /// The latency, in clock ticks, above which a span freezes the recorders. Relaxed: it publishes no other data.
    threshold: AtomicU64,
    initial_threshold: Ticks,
    /// The time of the last call of `reset`. Workers don't lock it while recording.
    reset_at: Mutex<Ticks>,
}

impl FreezeTrigger {
    pub fn new(threshold: Ticks) -> Self {
        Self {
            is_frozen: AtomicBool::new(false),
            threshold: AtomicU64::new(threshold.0),
            initial_threshold: threshold,
            reset_at: Mutex::new(Ticks::ZERO),
        }
    }

    /// Restores the initial threshold, which `unfreeze` may have raised.
    pub fn reset(&self, now: Ticks) {
        let mut reset_at = self.lock_reset_time();
        *reset_at = now;
        self.threshold.store(self.initial_threshold.0, Relaxed);
    }

    /// Hold the guard while raising the threshold, so that a span from before a `reset` cannot raise it afterwards.
    pub fn lock_reset_time(&self) -> MutexGuard<'_, Ticks> {
        self.reset_at.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn freeze(&self) {
        // Release: pairs with the Acquire in `is_frozen`, so that the reader sees the span that caused the freeze.
        self.is_frozen.store(true, Release);
    }

    pub fn is_frozen(&self) -> bool {
        // Acquire: pairs with the Releases in `freeze` and `unfreeze`.
        self.is_frozen.load(Acquire)
    }

    /// Resumes recording, and raises the threshold to at least `min_threshold`.
    pub fn unfreeze(&self, min_threshold: Ticks) {
        self.threshold.fetch_max(min_threshold.0, Relaxed);
        // Release: pairs with the Acquire in `is_frozen`, so that reading the buffers happens before the next writes.
        self.is_frozen.store(false, Release);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RecordedSpan {
    pub activity: Activity,
    pub span: Span,
    pub name: &'static TaskName,
}

impl RecordedSpan {
    fn new_gap(started_at: Ticks, ended_at: Ticks) -> Self {
        Self { activity: Activity::Gap, span: Span::between(started_at, ended_at), name: GAP_NAME }
    }
}

#[derive(Default)]
#[repr(align(32))]
struct Slot {
    /// `None` if the slot is empty.
    name: AtomicCell<Option<&'static TaskName>>,
    submitted_at: TicksCell,
    started_at: TicksCell,
    /// The end time, with the activity's index in the top three bits. No timestamp uses those bits.
    tagged_end_time: Counter,
}

impl Slot {
    #[inline(always)]
    fn write(&self, RecordedSpan { activity, span, name }: RecordedSpan) {
        let activity_index = ACTIVITIES.iter().position(|&candidate| candidate == activity).unwrap_or(0) as u64;
        self.name.store(Some(name));
        self.submitted_at.set(span.submitted_at);
        self.started_at.set(span.started_at);
        self.tagged_end_time.set(span.ended_at.0 | activity_index << TIMESTAMP_BITS);
    }

    fn read(&self) -> Option<RecordedSpan> {
        let name = self.name.load()?;
        let tagged_end_time = self.tagged_end_time.get();
        let activity = *ACTIVITIES.get((tagged_end_time >> TIMESTAMP_BITS) as usize)?;
        let ended_at = Ticks(tagged_end_time % (1 << TIMESTAMP_BITS));
        let span = Span { submitted_at: self.submitted_at.get(), started_at: self.started_at.get(), ended_at };
        Some(RecordedSpan { activity, span, name })
    }
}

pub(crate) struct Recorder {
    write_count: AtomicU64,
    /// The start time of the first span that was skipped during the current freeze, or zero if there is none.
    gap_started_at: TicksCell,
    slowest_skipped: Slot,
    /// The sequence lock of `slowest_skipped`. It is odd during a write.
    skipped_sequence: AtomicU64,
    slots: Box<[Slot; SLOT_COUNT]>,
    trigger: Arc<FreezeTrigger>,
}

impl Recorder {
    /// Allocates the ring buffer and prefaults its pages. Returns `None` if the allocation fails.
    pub fn new(trigger: Arc<FreezeTrigger>) -> Option<Self> {
        let mut slots = Vec::new();
        slots.try_reserve_exact(SLOT_COUNT).ok()?;
        slots.resize_with(SLOT_COUNT, Slot::default);
        for slot in &slots {
            std::hint::black_box(slot).tagged_end_time.set(0);
        }
        Some(Self {
            write_count: AtomicU64::new(0),
            gap_started_at: TicksCell::default(),
            slowest_skipped: Slot::default(),
            skipped_sequence: AtomicU64::new(0),
            slots: slots.into_boxed_slice().try_into().ok()?,
            trigger,
        })
    }

    #[inline(always)]
    pub(super) fn record_span(&self, activity: Activity, span: Span, name: &'static TaskName) {
        let is_slow = matches!(activity, Activity::Task | Activity::Hook)
            && span.compute_latency() > Ticks(self.trigger.threshold.load(Relaxed));
        if self.trigger.is_frozen() || self.gap_started_at.get() != Ticks::ZERO {
            let is_skipped = self.handle_freeze(RecordedSpan { activity, span, name }, is_slow);
            if is_skipped {
                return;
            }
        }
        self.push_span(RecordedSpan { activity, span, name });
        if is_slow {
            std::hint::cold_path();
            self.trigger.freeze();
        }
    }

    #[inline(always)]
    fn push_span(&self, recorded: RecordedSpan) {
        // Relaxed: only this thread writes it.
        let write_count = self.write_count.load(Relaxed);
        self.slots[write_count as usize % SLOT_COUNT].write(recorded);
        // Release: pairs with the Acquire in `read_spans`.
        self.write_count.store(write_count + 1, Release);
    }

    /// Opens or extends the gap during a freeze, and closes it afterwards. Returns whether the trigger is frozen, in
    /// which case the caller must not push `recorded`.
    #[cold]
    #[inline(never)]
    fn handle_freeze(&self, recorded: RecordedSpan, is_slow: bool) -> bool {
        let span = recorded.span;
        let gap_started_at = self.gap_started_at.get();
        if !self.trigger.is_frozen() {
            if gap_started_at != Ticks::ZERO {
                self.push_span(RecordedSpan::new_gap(gap_started_at.min(span.started_at), span.started_at));
            }
            self.gap_started_at.set(Ticks::ZERO);
            self.slowest_skipped.name.store(None);
            return self.trigger.is_frozen();
        }
        if gap_started_at == Ticks::ZERO {
            self.gap_started_at.set(span.started_at);
        }
        if is_slow
            && self.slowest_skipped.read().is_none_or(|slowest| slowest.span.compute_latency() < span.compute_latency())
        {
            // The two Releases of this sequence lock pair with the Acquires in `read_slowest_skipped_span`.
            let sequence = self.skipped_sequence.fetch_add(1, Relaxed);
            fence(Release);
            self.slowest_skipped.write(recorded);
            self.skipped_sequence.store(sequence + 2, Release);
        }
        true
    }

    /// Returns `None` if the slot is empty, or if a write to it is in progress.
    fn read_slowest_skipped_span(&self) -> Option<RecordedSpan> {
        // The two Acquires of this sequence lock pair with the Releases in `handle_freeze`.
        let sequence = self.skipped_sequence.load(Acquire);
        let skipped = self.slowest_skipped.read();
        fence(Acquire);
        let is_consistent = sequence.is_multiple_of(2) && sequence == self.skipped_sequence.load(Relaxed);
        if is_consistent { skipped } else { None }
    }

    /// Returns the recorded spans, oldest first. The trigger must be frozen.
    pub fn read_spans(&self) -> Vec<RecordedSpan> {
        // Acquire: pairs with the Release in `push_span`.
        let write_count = self.write_count.load(Acquire);
        let positions = write_count.saturating_sub(SLOT_COUNT as u64 - 1)..write_count;
        let mut spans =
            Vec::from_iter(positions.filter_map(|position| self.slots[position as usize % SLOT_COUNT].read()));
        let Some(skipped) = self.read_slowest_skipped_span() else { return spans };
        let last_ended_at = spans.last().map(|last| last.span.ended_at);
        // End times are compared, because the last span may be a wait that is nested in the skipped one.
        if last_ended_at.is_some_and(|ended_at| ended_at >= skipped.span.ended_at) {
            return spans;
        }
        if let Some(ended_at) = last_ended_at
            && ended_at <= skipped.span.started_at
        {
            spans.push(RecordedSpan::new_gap(ended_at, skipped.span.started_at));
        }
        spans.push(skipped);
        spans
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TASK_NAME: &TaskName = &TaskName::new("task");
    const WAIT_NAME: &TaskName = &TaskName::new("wait");

    fn record_task(recorder: &Recorder, start: u64, end: u64) {
        recorder.record_span(Activity::Task, Span::between(Ticks(start), Ticks(end)), TASK_NAME);
    }

    /// Returns the name and start time of each span.
    fn list_spans(recorder: &Recorder) -> Vec<(&'static str, u64)> {
        recorder.read_spans().iter().map(|recorded| (recorded.name.as_str(), recorded.span.started_at.0)).collect()
    }

    #[test]
    fn frozen_recorder_keeps_its_slowest_span_and_records_a_gap() {
        let trigger = Arc::new(FreezeTrigger::new(Ticks(10)));
        let recorder = Recorder::new(Arc::clone(&trigger)).unwrap();
        for (start, end) in [(1, 2), (3, 20), (21, 22), (30, 90), (91, 110)] {
            record_task(&recorder, start, end);
        }
        assert_eq!(list_spans(&recorder), [("task", 1), ("task", 3), ("not recorded", 20), ("task", 30)]);
        trigger.unfreeze(Ticks::ZERO);
        record_task(&recorder, 200, 201);
        assert_eq!(list_spans(&recorder), [("task", 1), ("task", 3), ("not recorded", 21), ("task", 200)]);
    }

    #[test]
    fn slow_task_that_ends_during_a_freeze_is_kept_even_if_its_nested_wait_is_recorded() {
        let trigger = Arc::new(FreezeTrigger::new(Ticks(10)));
        let recorder = Recorder::new(Arc::clone(&trigger)).unwrap();
        recorder.record_span(Activity::Wait, Span::between(Ticks(5), Ticks(8)), WAIT_NAME);
        trigger.freeze();
        record_task(&recorder, 1, 90);
        assert_eq!(list_spans(&recorder), [("wait", 5), ("task", 1)]);
    }
}
