//! A record's stamp: the words between its header and its task, which hold its sequence number and its submit time.
//!
//! If submit A happens before submit B, A has the smaller sequence number. Where the kernel uses the time-stamp counter
//! as its clocksource and successive readings always differ, the sequence number is that counter, read after an
//! `lfence`. Elsewhere it is a ticket from an atomic counter that the stripe's producers share.
//!
//! If the kernel stops trusting the time-stamp counter later, the lanes keep their layout. Each sequence number is then
//! the maximum of the counter and the stripe's previous sequence number plus one.
//!
//! A stripe's only lane needs no sequence numbers, and skips the `lfence` or the ticket. A lane is counted from before
//! its first submit until its last task has run, so a submit that follows one in another lane sees a count of at least
//! two.
//!
//! The fast path uses its writer's copy of that count. A thread that changes the count to or from one, or marks the
//! counter as untrusted, then sets `RELOAD_LANE_COUNT` on the lanes. So any submit that follows takes the slow path once,
//! and reloads the copy.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crossbeam_utils::CachePadded;

use crate::config::{Order, Timing};
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::os::prefetch_for_write;
use crate::primitives::{AtomicU32, AtomicU64};
use crate::task::Word;
use crate::warm_up::is_warming_up;

/// The stamp words that each record of a lane has. The discriminant is the number of words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StampLayout {
    /// No stamp.
    Bare = 0,
    /// The timestamp, which is also the sequence number.
    Time = 1,
    /// A ticket as the sequence number, then the timestamp. Used if the clock cannot order events.
    TicketAndTime = 2,
}

impl StampLayout {
    pub fn new(timing: Timing, order: Order, clock: &Clock) -> Self {
        match (order, timing) {
            // This layout disables the fast path, which does not inform the simulation of a submit.
            _ if clock.is_simulated() => Self::TicketAndTime,
            (Order::PerProducer, Timing::Off) => Self::Bare,
            (Order::Submission, _) if !clock.can_order_events() => Self::TicketAndTime,
            _ => Self::Time,
        }
    }
}

/// The values of a record's stamp words. It is created when a submit begins, so that the task's wait time includes any
/// wait for capacity.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp {
    pub(super) ticket: u64,
    /// Clock ticks, shifted left by one bit. The lowest bit is set if the task is to be timed.
    pub(super) time_word: u64,
}

/// Returns the submit time in `time_word`, or `None` if the task is not to be timed.
#[inline(always)]
pub(super) fn decode_submit_time(time_word: u64) -> Option<Ticks> {
    (time_word & 1 == 1).then_some(decode_ticks(time_word))
}

#[inline(always)]
pub(super) fn decode_ticks(time_word: u64) -> Ticks {
    Ticks(time_word >> 1)
}

/// The state from which the producers of one registry derive their sequence numbers.
#[derive(Default)]
pub(super) struct Sequencer {
    /// The number of lanes that are open or still hold tasks, combined with `COUNTER_UNTRUSTED`.
    lane_count: CachePadded<AtomicU32>,
    last_ticket: CachePadded<AtomicU64>,
}

/// Set in `lane_count` once the time-stamp counter no longer orders submits. It also makes the value exceed one.
const COUNTER_UNTRUSTED: u32 = 1 << 31;

// Loads are Relaxed. A lane is added before its first submit, so by coherence any submit that follows that one sees it
// counted. A lane is removed only after the stripe has run all its tasks.
impl Sequencer {
    /// Returns the new number of lanes.
    pub fn add_lane(&self) -> u32 {
        // AcqRel: pairs with `mark_counter_untrusted`. Either the new writer sees the mark, or that caller sees its lane.
        (self.lane_count.fetch_add(1, AcqRel) & !COUNTER_UNTRUSTED) + 1
    }

    /// Returns the new number of lanes.
    pub fn remove_lane(&self) -> u32 {
        (self.lane_count.fetch_sub(1, Relaxed) & !COUNTER_UNTRUSTED) - 1
    }

    pub fn mark_counter_untrusted(&self) {
        // AcqRel: pairs with `add_lane`.
        self.lane_count.fetch_or(COUNTER_UNTRUSTED, AcqRel);
    }

    /// Tickets start at 1, because a stripe's only lane uses 0. They order submits because the modification order of
    /// `last_ticket` is consistent with happens-before.
    #[inline(always)]
    fn take_ticket(&self) -> u64 {
        self.last_ticket.fetch_add(1, Relaxed) + 1
    }

    /// Like [`Self::take_ticket`], but the result is at least `minimum`.
    #[inline(always)]
    fn take_ticket_at_least(&self, minimum: u64) -> u64 {
        let compute_next = |last_ticket: u64| minimum.max(last_ticket + 1);
        let last_ticket = self.last_ticket.update(Relaxed, Relaxed, compute_next);
        compute_next(last_ticket)
    }
}

/// Creates the stamps of one writer. The order of the fields keeps those that the fast path reads in the first cache
/// line of `Writer`.
#[repr(C)]
pub(super) struct Stamper {
    /// The number of submits up to and including the next timed one. If timing is off, it never reaches zero.
    submits_until_timed: u64,
    /// The number of submits from one timed task to the next, or zero if timing is off.
    timing_period: u32,
    /// A copy of `Sequencer::lane_count` under `Order::Submission`, and otherwise zero.
    cached_lane_count: u32,
    is_submission_order: bool,
    /// Whether a stamp is a single reading of the time-stamp counter.
    pub uses_counter: bool,
    pub layout: StampLayout,
}

impl Stamper {
    pub fn new(timing: Timing, order: Order, clock: &Clock) -> Self {
        let layout = StampLayout::new(timing, order, clock);
        let timing_period = match timing {
            Timing::Every => 1,
            Timing::Sampled(period) => period,
            Timing::Off => 0,
        };
        Self {
            // The first task is timed. Otherwise short-lived producers would never be sampled.
            submits_until_timed: if timing == Timing::Off { u64::MAX } else { 1 },
            timing_period,
            cached_lane_count: 0,
            is_submission_order: order == Order::Submission,
            uses_counter: layout == StampLayout::Time && clock.is_counter(),
            layout,
        }
    }

    #[inline]
    pub fn reload_lane_count(&mut self, sequencer: &Sequencer) {
        if self.is_submission_order {
            self.cached_lane_count = sequencer.lane_count.load(Relaxed);
        }
    }

    /// `may_use_new_lane` is `true` if the task may be pushed to a lane that `sequencer` has not counted yet.
    #[inline]
    pub fn make_stamp(&mut self, sequencer: &Sequencer, clock: Clock, may_use_new_lane: bool) -> Stamp {
        self.reload_lane_count(sequencer);
        self.make_stamp_with(|| sequencer, self.layout, clock, may_use_new_lane, || ())
    }

    /// [`Self::make_stamp`] for the fast path, which requires `uses_counter`, and a lane with no flag set. It compiles
    /// to code without calls, and calls `get_sequencer` only if the counter is untrusted.
    ///
    /// It prefetches `record`, so that the cache line is transferred from the polling stripe while the counter is read.
    /// With an earlier prefetch, the stripe could take the line back before the record is written.
    #[inline(always)]
    pub fn make_counter_stamp<'a>(
        &mut self,
        get_sequencer: impl Fn() -> &'a Sequencer,
        clock: Clock,
        record: *mut Word,
    ) -> Stamp {
        debug_assert!(self.uses_counter);
        let may_use_new_lane = false;
        let prefetch_record = || prefetch_for_write(record);
        self.make_stamp_with(get_sequencer, StampLayout::Time, clock.as_counter(), may_use_new_lane, prefetch_record)
    }

    /// Counts a submit, and returns whether its task is to be timed.
    #[inline(always)]
    fn choose_timing(&mut self) -> bool {
        if self.timing_period == 1 {
            return true;
        }
        std::hint::cold_path();
        // Warm-up tasks must not change which of the other tasks are sampled.
        if is_warming_up() {
            return false;
        }
        self.submits_until_timed -= 1;
        let is_timed = self.submits_until_timed == 0;
        if is_timed {
            self.submits_until_timed = self.timing_period.into();
        }
        is_timed
    }

    #[inline(always)]
    fn make_stamp_with<'a>(
        &mut self,
        get_sequencer: impl Fn() -> &'a Sequencer,
        layout: StampLayout,
        clock: Clock,
        may_use_new_lane: bool,
        before_clock_read: impl FnOnce(),
    ) -> Stamp {
        let is_timed = self.choose_timing();
        // A task in a stripe's only lane has no predecessor in another lane. Its sequence number only has to be less
        // than those of later submits, so zero is valid.
        let lane_count = self.cached_lane_count;
        let needs_sequence_number = lane_count > 1 || may_use_new_lane && self.is_submission_order;
        let needs_ticket = needs_sequence_number && layout == StampLayout::TicketAndTime;
        let ticket = if needs_ticket { get_sequencer().take_ticket() } else { 0 };
        let is_time_sequence_number = needs_sequence_number && layout == StampLayout::Time;
        if is_time_sequence_number {
            clock.order_next_reading();
        }
        before_clock_read();
        let mut ticks = if is_timed || is_time_sequence_number { clock.now().0 } else { 0 };
        if is_time_sequence_number && lane_count & COUNTER_UNTRUSTED != 0 {
            std::hint::cold_path();
            ticks = get_sequencer().take_ticket_at_least(ticks);
        }
        Stamp { ticket, time_word: ticks << 1 | u64::from(is_timed) }
    }
}

#[cfg(all(test, not(striped_loom)))]
mod tests {
    use super::*;

    #[test]
    fn sequence_numbers_increase_on_an_untrusted_counter_that_differs_between_cpus() {
        let (clock, ticks) = Clock::new_manual();
        let mut stamper =
            Stamper { layout: StampLayout::Time, ..Stamper::new(Timing::Every, Order::Submission, &clock) };
        let sequencer = Sequencer::default();
        sequencer.add_lane();
        sequencer.mark_counter_untrusted();
        let may_use_new_lane = false;
        for (reading, expected) in [(5000, 5000), (1000, 5001), (1000, 5002), (6000, 6000)] {
            ticks.store(reading, Relaxed);
            let stamp = stamper.make_stamp(&sequencer, clock, may_use_new_lane);
            assert_eq!(decode_submit_time(stamp.time_word), Some(Ticks(expected)));
        }
    }
}
