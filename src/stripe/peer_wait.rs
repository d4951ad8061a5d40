//! What a stripe publishes while it waits for other workers, at a multi-key task or in a checkpoint: its edge in the wait
//! graph, and the poisoned stripe that it depends on.

use std::sync::Arc;
use std::time::Duration;

use super::core::StripeCore;
use crate::health::{Health, HealthStage};
use crate::os::Ticks;
use crate::runtime::Core;
use crate::sync::Signals;
use crate::wait::{GraphWaiter, WaitGraph, WaitKind};
use crate::worker_id::WorkerId;

/// How often a waiting stripe that spins updates its edge in the wait graph.
const DIAGNOSIS_PERIOD: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct PeerWait {
    graph_waiter: Option<GraphWaiter<'static>>,
    next_diagnosis_at: Ticks,
    /// See [`StripeLanes::notify_reply_waiters`](super::StripeLanes::notify_reply_waiters).
    notified_count: Option<u64>,
}

/// A worker that a stripe is waiting for.
pub(super) struct Peer {
    id: WorkerId,
    /// The health of its stripe if that is poisoned, or else of a poisoned stripe that it is waiting for.
    poisoned_health: Option<Arc<Health>>,
}

impl Peer {
    pub fn new(core: &Core, worker_index: usize) -> Self {
        let poisoned_health = core.stripes.get(worker_index).and_then(|stripe| match stripe.health.get_stage() {
            HealthStage::Poisoned => Some(Arc::clone(&stripe.health)),
            _ => stripe.health.get_poisoned_blocker(),
        });
        Self { id: core.workers[worker_index].id, poisoned_health }
    }
}

impl<S: 'static> StripeCore<'_, S> {
    /// Returns whether the stripe is at a multi-key task or in a checkpoint.
    pub fn is_waiting_for_peers(&self) -> bool {
        self.lanes.pending.intersects(Signals::BARRIER | Signals::IN_CHECKPOINT)
    }

    /// For a stripe that has no work: publishes which workers it is waiting for, if any. Returns whether one of them needs
    /// a repair, so that the stripe's waiters must be checked.
    ///
    /// A worker has one edge, so `may_add_edge` must be `false` while the stripe is paused.
    #[cold]
    pub fn diagnose_peer_wait(&mut self, may_add_edge: bool, now: Ticks) -> bool {
        if now < self.peer_wait.next_diagnosis_at {
            return false;
        }
        let peers = if self.is_at_barrier() { self.list_barrier_peers() } else { self.poll_checkpoint_peers() };
        let Some(peers) = peers else { return false };
        self.peer_wait.next_diagnosis_at = now + self.runner.convert_rate_limit(DIAGNOSIS_PERIOD);

        let worker = self.runner.worker;
        let make_waiter = || {
            GraphWaiter::new(WaitGraph::get_global(), worker.id, WaitKind::Barrier, Some(Arc::clone(&worker.blocker)))
        };
        if may_add_edge {
            let blockers = peers.iter().map(|peer| vec![peer.id]).collect();
            // The result is always false for this kind of wait.
            self.peer_wait.graph_waiter.get_or_insert_with(make_waiter).is_deadlocked(blockers);
        }

        let poisoned_blocker = peers.into_iter().find_map(|peer| peer.poisoned_health);
        let needs_repair = poisoned_blocker.is_some();
        self.status.health.set_poisoned_blocker(poisoned_blocker);
        if needs_repair {
            self.lanes.notify_reply_waiters(self.status, &mut self.peer_wait.notified_count);
        } else {
            self.peer_wait.notified_count = None;
        }
        needs_repair
    }

    /// Must be called when a waiting stripe runs other work, which makes its edge in the wait graph stale.
    pub fn interrupt_peer_wait(&mut self) {
        self.peer_wait.graph_waiter = None;
    }

    pub(super) fn end_peer_wait(&mut self) {
        self.status.health.set_poisoned_blocker(None);
        self.peer_wait = PeerWait::default();
    }
}
