//! Conditions on a lane's free space, which a thread can check without holding the lane's reader or writer.

use std::ops::Range;
use std::sync::Arc;

use super::registry::LaneRegistry;
use super::status::LaneStatus;
use crate::admission::{BudgetShare, Readiness};

/// A snapshot of a full lane, which determines when the rejected submit should retry. It is valid for one wait.
pub(crate) struct CapacityWatch {
    pub(super) registry: Arc<LaneRegistry>,
    pub(super) status: Arc<LaneStatus>,
    /// From the read position to the write position, at the time of the rejection.
    pub(super) backlog: Range<u64>,
    pub(super) has_memory: bool,
    /// The size of the block set that the rejected record needs, or zero if it needs no larger set.
    pub(super) required_set_bytes: usize,
}

impl CapacityWatch {
    pub fn get_readiness(&self) -> Readiness {
        let read_position = self.status.get_read_position();
        let is_empty = read_position >= self.backlog.end;
        let block_bytes = self.registry.spec.ring.get_block_bytes() as u64;
        if self.registry.is_throttled() && !is_empty {
            Readiness::NotReady
        } else if is_empty && self.needs_allocation() {
            if self.is_allocation_within_budget() { Readiness::Ready } else { Readiness::OutOfMemory }
        } else if is_empty || read_position >= self.backlog.start + block_bytes {
            Readiness::Ready
        } else if read_position > self.backlog.start {
            Readiness::PartlyReady
        } else {
            Readiness::NotReady
        }
    }

    /// Returns whether the retry must allocate a block set even if the lane is empty.
    fn needs_allocation(&self) -> bool {
        !self.has_memory || self.required_set_bytes > 0 || self.status.is_reclaimed()
    }

    fn is_allocation_within_budget(&self) -> bool {
        let spec = &self.registry.spec.ring;
        let set_bytes = self.required_set_bytes.max(spec.compute_next_set_bytes(0));
        let footprint = spec.get_set_backing(set_bytes).compute_footprint(set_bytes);
        self.registry.budgets.lanes.get_available_bytes(BudgetShare::All) >= footprint
    }
}

/// A lane whose backlog has exceeded its capacity.
#[derive(Clone)]
pub(crate) struct LaneOverflow {
    status: Arc<LaneStatus>,
    /// The read position at which the lane is half empty again.
    drained_position: u64,
}

impl LaneOverflow {
    pub(super) fn new(status: Arc<LaneStatus>, drained_position: u64) -> Self {
        Self { status, drained_position }
    }

    pub fn is_drained(&self) -> bool {
        self.status.get_read_position() >= self.drained_position
    }

    pub fn is_same_lane(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.status, &other.status)
    }
}
