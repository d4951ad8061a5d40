//! Waiting until a set of executors is quiescent, once their phases exclude outside submits. Shutdown, `drain` and
//! `quiesce` all use this.
//!
//! It proceeds in *hops*. A hop flushes every executor, and then waits for each running hook, timer or source to
//! return. The tasks of one hop may submit those of the next. The executors are quiescent after a hop that began and
//! ended with no unfinished task, and during which no task finished: then no code is left that could submit.

use std::task::Waker;

use super::{Core, Flush, OnPoison, Phase};
use crate::admission::Readiness;
use crate::error::Error;
use crate::sync::Signals;
use crate::wait::{Blockers, WaitReason, WaitRegistration};

/// A closing stripe must also have fired its due timers, which takes three increments of its service count. The first
/// may predate the shutdown. The second advances the timer cutoff past the hop's tasks. The third shows that no timer
/// is left before that cutoff.
const SERVICES_WHILE_CLOSING: u64 = 3;

pub(crate) struct Quiescence<'a> {
    cores: Vec<&'a Core>,
    on_poison: OnPoison,
    remaining_hops: u64,
    /// The count of finished tasks at the start of the hop, if no task was unfinished then.
    drained_count_at_start: Option<u64>,
    flushes: Vec<Flush<'a>>,
    /// The stripes with internal tasks that have not been between two time slices since the flushes.
    pending_stripes: Vec<(&'a Core, usize)>,
    /// The service count of the last of `pending_stripes` when the wait for it began.
    initial_service_count: Option<u64>,
    registration: WaitRegistration<Core>,
}

impl<'a> Quiescence<'a> {
    pub fn new(cores: Vec<&'a Core>, on_poison: OnPoison, max_hops: u64) -> Self {
        let mut quiescence = Self {
            cores,
            on_poison,
            remaining_hops: max_hops,
            drained_count_at_start: None,
            flushes: Vec::new(),
            pending_stripes: Vec::new(),
            initial_service_count: None,
            registration: WaitRegistration::default(),
        };
        quiescence.begin_hop();
        quiescence
    }

    /// Returns the count of finished tasks, if no task is unfinished.
    fn count_finished_if_drained(&self) -> Option<u64> {
        let count_finished = || self.cores.iter().map(|core| core.count_finished()).sum::<u64>();
        let finished_count = count_finished();
        let is_drained = self.cores.iter().all(|core| core.is_drained()) && count_finished() == finished_count;
        is_drained.then_some(finished_count)
    }

    fn begin_hop(&mut self) {
        self.drained_count_at_start = self.count_finished_if_drained();
        self.flushes = self.cores.iter().map(|core| Flush::for_executor(core, self.on_poison)).collect();
        for &core in &self.cores {
            let stripes = (0..core.stripes.len()).filter(|&stripe| core.stripes[stripe].has_internal_tasks());
            self.pending_stripes.extend(stripes.map(|stripe| (core, stripe)));
        }
    }

    /// Returns `Some(Ok(()))` when the executors are quiescent or no hop remains, and `None` while it is pending.
    pub fn poll(&mut self, waker: Option<&Waker>) -> Option<Result<(), Error>> {
        while let Some(flush) = self.flushes.last_mut() {
            if let Err(error) = flush.poll(waker)? {
                return Some(Err(error));
            }
            self.flushes.pop();
        }
        while let Some(&(core, stripe)) = self.pending_stripes.last() {
            if !self.poll_stripe(core, stripe, waker) {
                return None;
            }
            self.pending_stripes.pop();
            self.initial_service_count = None;
        }
        let is_quiescent =
            self.drained_count_at_start.is_some() && self.drained_count_at_start == self.count_finished_if_drained();
        if is_quiescent || self.remaining_hops == 0 {
            return Some(Ok(()));
        }
        self.remaining_hops -= 1;
        self.begin_hop();
        // It returns between hops, so that the caller can apply its timeout.
        if let Some(waker) = waker {
            waker.wake_by_ref();
        }
        None
    }

    /// Returns whether the internal tasks that `stripe` was running at the first call have returned.
    fn poll_stripe(&mut self, core: &Core, stripe: usize, waker: Option<&Waker>) -> bool {
        let status = &core.stripes[stripe];
        let is_first_poll = self.initial_service_count.is_none();
        let initial_count = *self.initial_service_count.get_or_insert_with(|| status.get_service_count());
        if let Some(waker) = waker {
            status.wake_when(&mut self.registration, WaitReason::Progress, waker, |_| Readiness::Ready);
        } else if is_first_poll {
            status.doorbell.notify(Signals::WAITERS);
        }
        let required_count = if core.lifecycle.get_phase() >= Phase::Closing { SERVICES_WHILE_CLOSING } else { 1 };
        status.get_service_count() >= initial_count + required_count || core.workers[stripe].has_exited()
    }

    pub fn get_blockers(&self) -> Blockers {
        match (self.flushes.last(), self.pending_stripes.last()) {
            (Some(flush), _) => flush.get_blockers(),
            (None, Some(&(core, stripe))) => vec![vec![core.workers[stripe].id]],
            (None, None) => Blockers::new(),
        }
    }
}
