//! The wait graph: which worker waits for which, across all executors, so that a deadlock becomes an error.
//!
//! A wait has [`Blockers`]: groups of workers, in each of which at least one member must make progress. A worker is
//! *blocked* if one of its groups contains only blocked workers. A blocked worker that is on a cycle is deadlocked.
//!
//! An edge can be stale: its waiter's condition holds, but the waiter has not polled yet. So a cycle counts only after
//! each member has polled unsuccessfully since the last member began to wait. None has made progress since, so none
//! ever will.
//!
//! Only waiting workers take the graph's lock. Observers read a worker's [`BlockerCell`] instead.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, LazyLock};

use crate::primitives::{Mutex, lock};
use crate::worker_id::{ExecutorName, WorkerId};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitKind {
    /// It has no timeout. It fails if it is on a cycle of such waits.
    Unbounded,
    /// It has a timeout, so it is never reported as deadlocked.
    Timed,
    /// A stripe's pause between tasks. It is ended if it is on any cycle.
    Pause,
    /// A stripe's wait at a multi-key task or in a checkpoint. It cannot be ended, so another member of its cycle is.
    Barrier,
}

/// The condition for a wait to end: in every group, at least one worker makes progress.
pub(crate) type Blockers = Vec<Vec<WorkerId>>;

struct Edge {
    kind: WaitKind,
    blockers: Blockers,
    /// The graph's version when the edge was inserted.
    inserted_version: u64,
    /// The latest version after which the waiter has polled unsuccessfully.
    confirmed_version: u64,
}

#[derive(Default)]
struct Edges {
    /// Incremented by each insertion.
    version: u64,
    by_worker: BTreeMap<WorkerId, Edge>,
}

impl Edges {
    /// Returns the members of those of `worker`'s groups that contain only `blocked` workers.
    fn list_blocked_dependencies(&self, worker: WorkerId, blocked: &BTreeSet<WorkerId>) -> Vec<WorkerId> {
        let groups = self.by_worker[&worker].blockers.iter();
        groups.filter(|group| group.iter().all(|member| blocked.contains(member))).flatten().copied().collect()
    }

    fn is_in_deadlock_cycle(&self, start: WorkerId) -> bool {
        let is_pause = self.by_worker[&start].kind == WaitKind::Pause;
        // Assume that every waiter is blocked, and remove those that depend only on workers that are not.
        let candidates = self
            .by_worker
            .iter()
            .filter(|(_, edge)| is_pause || matches!(edge.kind, WaitKind::Unbounded | WaitKind::Barrier));
        let mut blocked = BTreeSet::from_iter(candidates.map(|(&worker, _)| worker));
        loop {
            let is_unblocked = |worker: &WorkerId| self.list_blocked_dependencies(*worker, &blocked).is_empty();
            let unblocked = Vec::from_iter(blocked.iter().copied().filter(is_unblocked));
            if unblocked.is_empty() {
                break;
            }
            for worker in unblocked {
                blocked.remove(&worker);
            }
        }

        let mut reached = BTreeMap::new();
        let mut pending = self.list_blocked_dependencies(start, &blocked);
        while let Some(worker) = pending.pop() {
            if reached.insert(worker, &self.by_worker[&worker]).is_none() {
                pending.extend(self.list_blocked_dependencies(worker, &blocked));
            }
        }
        let last_insertion = reached.values().map(|edge| edge.inserted_version).max();
        reached.contains_key(&start) && reached.values().all(|edge| Some(edge.confirmed_version) >= last_insertion)
    }
}

#[derive(Default)]
pub(crate) struct WaitGraph {
    edges: Mutex<Edges>,
    /// Incremented under the lock by each insertion, confirmation and removal. Relaxed throughout: a stale value only
    /// postpones a waiter's next check.
    change_count: AtomicU64,
}

impl WaitGraph {
    /// Returns the graph that all executors of the process share.
    pub fn get_global() -> &'static Self {
        static GRAPH: LazyLock<WaitGraph> = LazyLock::new(WaitGraph::default);
        &GRAPH
    }

    /// Holds the graph's lock until the result is dropped.
    #[cfg(all(test, not(striped_loom)))]
    pub fn hold_lock(&self) -> impl Sized {
        lock(&self.edges)
    }
}

/// One of the workers that a worker is waiting for, in a form that observers read without a lock.
#[derive(Default)]
pub(crate) struct BlockerCell {
    /// The executor's name in the high half, and the worker's index plus one in the low half. Zero if there is none.
    bits: AtomicU64,
}

impl BlockerCell {
    fn store(&self, blocker: Option<WorkerId>) {
        let bits = blocker.map_or(0, |id| (u64::from(id.executor.to_bits()) << 32) | (id.index as u64 + 1));
        // Release: pairs with the Acquire in `load`, after which the interned name is visible.
        self.bits.store(bits, Release);
    }

    /// Returns the blocker's executor name and its index there.
    pub fn load(&self) -> Option<(&'static str, usize)> {
        // Acquire: pairs with the Release in `store`.
        let bits = self.bits.load(Acquire);
        let index = (bits as u32).checked_sub(1)?;
        Some((ExecutorName::from_bits((bits >> 32) as u32).as_str(), index as usize))
    }
}

/// A worker's edge in the graph. The first check inserts it, and dropping this removes it.
pub(crate) struct GraphWaiter<'a> {
    graph: &'a WaitGraph,
    worker: WorkerId,
    kind: WaitKind,
    blocker_cell: Option<Arc<BlockerCell>>,
    /// The graph's version at the latest check.
    checked_version: Option<u64>,
    /// The graph's change count at the latest check, if that check left the edge confirmed for the current version.
    confirmed_change_count: Option<u64>,
}

impl<'a> GraphWaiter<'a> {
    pub fn new(graph: &'a WaitGraph, worker: WorkerId, kind: WaitKind, blocker_cell: Option<Arc<BlockerCell>>) -> Self {
        Self { graph, worker, kind, blocker_cell, checked_version: None, confirmed_change_count: None }
    }

    /// Returns false if [`Self::is_deadlocked`], with the same blockers, would change nothing and return false again.
    pub fn needs_check(&self) -> bool {
        self.confirmed_change_count != Some(self.graph.change_count.load(Relaxed))
    }

    /// Must be called after an unsuccessful poll. It returns true for exactly one member of a cycle.
    pub fn is_deadlocked(&mut self, blockers: Blockers) -> bool {
        if let Some(cell) = &self.blocker_cell {
            cell.store(blockers.iter().flatten().copied().find(|&blocker| blocker != self.worker));
        }
        let edges = &mut *lock(&self.graph.edges);
        let has_changed = match (edges.by_worker.get_mut(&self.worker), self.checked_version) {
            (Some(edge), Some(version)) if edge.kind == self.kind && edge.blockers == blockers => {
                std::mem::replace(&mut edge.confirmed_version, version) != version
            }
            _ => {
                edges.version += 1;
                let edge = Edge { kind: self.kind, blockers, inserted_version: edges.version, confirmed_version: 0 };
                edges.by_worker.insert(self.worker, edge);
                true
            }
        };
        let is_confirmed = self.checked_version == Some(edges.version);
        self.checked_version = Some(edges.version);

        let is_deadlocked =
            matches!(self.kind, WaitKind::Unbounded | WaitKind::Pause) && edges.is_in_deadlock_cycle(self.worker);
        if is_deadlocked {
            edges.by_worker.remove(&self.worker);
        }
        if has_changed || is_deadlocked {
            self.graph.change_count.fetch_add(1, Relaxed);
        }
        self.confirmed_change_count = is_confirmed.then(|| self.graph.change_count.load(Relaxed));
        is_deadlocked
    }
}

impl Drop for GraphWaiter<'_> {
    fn drop(&mut self) {
        if self.checked_version.is_none() {
            return;
        }
        if let Some(cell) = &self.blocker_cell {
            cell.store(None);
        }
        let mut edges = lock(&self.graph.edges);
        edges.by_worker.remove(&self.worker);
        self.graph.change_count.fetch_add(1, Relaxed);
    }
}

#[cfg(all(test, not(striped_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_needs_a_check_only_until_the_graph_is_stable_and_still_finds_a_later_cycle() {
        let graph = WaitGraph::default();
        let [first, second] = [0, 1].map(|index| WorkerId::new(ExecutorName::intern("graph"), index));
        let cell = Arc::new(BlockerCell::default());
        let mut pause = GraphWaiter::new(&graph, first, WaitKind::Pause, Some(Arc::clone(&cell)));
        for _ in 0..2 {
            assert!(pause.needs_check());
            assert!(!pause.is_deadlocked(vec![vec![second]]));
        }
        assert!(!pause.needs_check());
        assert_eq!(cell.load(), Some(("graph", 1)));

        let mut timed_wait = GraphWaiter::new(&graph, second, WaitKind::Timed, None);
        assert!(!timed_wait.is_deadlocked(vec![vec![first]]));
        while pause.needs_check() {
            assert!(!pause.is_deadlocked(vec![vec![second]]));
        }
        assert!(!timed_wait.is_deadlocked(vec![vec![first]]));
        assert!(pause.needs_check());
        assert!(pause.is_deadlocked(vec![vec![second]]));
        drop(pause);
        assert_eq!(cell.load(), None);
    }
}
