//! The queue of callers, blocking and async alike, that sleep until a worker has made enough progress.
//!
//! A caller registers a condition and a waker, under a ticket that it keeps until its wait ends, and then notifies the
//! worker. From then on the worker evaluates the conditions between time slices, in ticket order, and wakes and removes
//! the entries whose condition holds. So no event is lost between a caller's last poll and its sleep, and a caller that
//! never polls again blocks no other. A worker with no waiters does none of this, and one that finds the queue locked
//! retries later.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

use crate::admission::Readiness;
use crate::error::catch_panic;
use crate::primitives::{Mutex, lock};

/// The most `PartlyReady` waiters that one check wakes.
const MAX_PARTIAL_WAKES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitReason {
    /// The waiter competes for lane memory, so it is not woken before an earlier waiter that is `OutOfMemory`.
    Capacity,
    Progress,
}

struct Entry<C> {
    reason: WaitReason,
    condition: Box<dyn Fn(&C) -> Readiness + Send>,
    waker: Waker,
}

struct Entries<C> {
    last_ticket: u64,
    by_ticket: BTreeMap<u64, Entry<C>>,
}

/// `C` is the argument of the conditions.
pub(crate) struct WaitQueue<C>(Mutex<Entries<C>>);

impl<C> Default for WaitQueue<C> {
    fn default() -> Self {
        Self(Mutex::new(Entries { last_ticket: 0, by_ticket: BTreeMap::new() }))
    }
}

/// The state of a queue after [`WaitQueue::wake_ready_waiters`].
#[derive(Clone, Copy, Default)]
pub(crate) struct WakeSummary {
    pub waiter_count: usize,
    /// More waiters could have been woken, or the queue was locked.
    pub is_unfinished: bool,
    /// Some waiter needs memory that other lanes hold.
    pub is_out_of_memory: bool,
}

impl<C> WaitQueue<C> {
    /// For an event that may end every wait.
    pub fn wake_all(&self) {
        let entries = std::mem::take(&mut lock(&self.0).by_ticket);
        wake_entries(entries.into_values());
    }

    /// Wakes the waiters that are `Ready`, and a few that are `PartlyReady` if `wakes_partly_ready`. It never blocks.
    pub fn wake_ready_waiters(&self, context: &C, wakes_partly_ready: bool) -> WakeSummary {
        let Ok(mut entries) = self.0.try_lock() else {
            return WakeSummary { waiter_count: 1, is_unfinished: true, is_out_of_memory: false };
        };
        let mut summary = WakeSummary::default();
        let mut remaining_partial_wakes = if wakes_partly_ready { MAX_PARTIAL_WAKES } else { 0 };
        let mut ready_tickets = Vec::new();
        for (&ticket, entry) in &entries.by_ticket {
            match (entry.condition)(context) {
                Readiness::NotReady => {}
                Readiness::OutOfMemory => summary.is_out_of_memory = true,
                _ if summary.is_out_of_memory && entry.reason == WaitReason::Capacity => {}
                Readiness::PartlyReady if remaining_partial_wakes == 0 => summary.is_unfinished = true,
                Readiness::PartlyReady => {
                    remaining_partial_wakes -= 1;
                    ready_tickets.push(ticket);
                }
                Readiness::Ready => ready_tickets.push(ticket),
            }
        }
        let ready_entries = Vec::from_iter(ready_tickets.iter().filter_map(|ticket| entries.by_ticket.remove(ticket)));
        summary.waiter_count = entries.by_ticket.len();
        drop(entries);
        wake_entries(ready_entries.into_iter());
        summary
    }
}

fn wake_entries<C>(entries: impl Iterator<Item = Entry<C>>) {
    // The conditions are dropped first, so that the first waiter to wake does not find the others still counted as
    // queued.
    let wakers = Vec::from_iter(entries.map(|entry| entry.waker));
    for waker in wakers {
        // A waker is user code. The panic hook reports its panic, and the other waiters must still be woken.
        let _ = catch_panic(|| crate::warm_up::wake_outside_warm_up(waker));
    }
}

/// One caller's queue and ticket. Dropping it removes the caller's entry.
pub(crate) struct WaitRegistration<C>(Option<(Arc<WaitQueue<C>>, u64)>);

impl<C> Default for WaitRegistration<C> {
    fn default() -> Self {
        Self(None)
    }
}

impl<C> WaitRegistration<C> {
    /// Inserts or replaces the caller's entry in `queue`, and removes any entry in another queue. The caller must then
    /// notify the queue's workers.
    pub fn register(
        &mut self,
        queue: &Arc<WaitQueue<C>>,
        reason: WaitReason,
        waker: &Waker,
        condition: impl Fn(&C) -> Readiness + Send + 'static,
    ) {
        let entry = Entry { reason, condition: Box::new(condition), waker: waker.clone() };
        if self.0.as_ref().is_some_and(|(current_queue, _)| !Arc::ptr_eq(current_queue, queue)) {
            *self = Self::default();
        }
        let mut entries = lock(&queue.0);
        let (_, ticket) = self.0.get_or_insert_with(|| {
            entries.last_ticket += 1;
            (Arc::clone(queue), entries.last_ticket)
        });
        let replaced_entry = entries.by_ticket.insert(*ticket, entry);
        // A waker's destructor is user code, which must not run under the lock.
        drop(entries);
        drop(replaced_entry);
    }

    pub fn is_registered(&self) -> bool {
        self.0.is_some()
    }

    /// Returns whether the caller has been woken since it last registered.
    pub fn is_woken(&self) -> bool {
        self.0.as_ref().is_some_and(|(queue, ticket)| !lock(&queue.0).by_ticket.contains_key(ticket))
    }
}

impl<C> Drop for WaitRegistration<C> {
    fn drop(&mut self) {
        if let Some((queue, ticket)) = &self.0 {
            // The entry is dropped after the lock is released: see `register`.
            let entry = lock(&queue.0).by_ticket.remove(ticket);
            drop(entry);
        }
    }
}
