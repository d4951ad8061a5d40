//! Memory budgets that several lanes or tasks share, and allocations that count against them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::os::memory::{Backing, Region};

/// A limit on a total number of bytes. Relaxed throughout: the count only enforces the limit, and publishes no data.
pub(crate) struct MemoryBudget {
    used_bytes: AtomicUsize,
    limit_bytes: usize,
}

/// The fraction of a budget up to which a request may raise the total usage.
#[derive(Clone, Copy)]
pub(crate) enum BudgetShare {
    All,
    /// The last quarter is reserved for lanes that have no memory yet, so that large lanes cannot starve them.
    ThreeQuarters,
}

/// The reason why an allocation failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AllocError {
    /// It would exceed a budget or a lane's size limit.
    AtLimit,
    /// The system failed to allocate the memory.
    OutOfMemory,
}

impl MemoryBudget {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self { used_bytes: AtomicUsize::new(0), limit_bytes })
    }

    fn get_ceiling(&self, share: BudgetShare) -> usize {
        match share {
            BudgetShare::All => self.limit_bytes,
            BudgetShare::ThreeQuarters => self.limit_bytes - self.limit_bytes / 4,
        }
    }

    pub fn get_used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub fn get_limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    pub(crate) fn get_available_bytes(&self, share: BudgetShare) -> usize {
        self.get_ceiling(share).saturating_sub(self.used_bytes.load(Relaxed))
    }

    /// Counts `bytes` against the limit until the result is dropped. Returns `None` if that would exceed the limit.
    pub fn try_reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        self.try_reserve_within(bytes, self.limit_bytes)
    }

    pub fn release_bytes(&self, bytes: usize) {
        if bytes > 0 {
            self.used_bytes.fetch_sub(bytes, Relaxed);
        }
    }

    fn try_reserve_within(self: &Arc<Self>, bytes: usize, ceiling: usize) -> Option<Reservation> {
        let add_within_ceiling = |used_bytes: usize| used_bytes.checked_add(bytes).filter(|&total| total <= ceiling);
        self.used_bytes.try_update(Relaxed, Relaxed, add_within_ceiling).ok()?;
        Some(Reservation { budget: Arc::clone(self), bytes })
    }

    pub(crate) fn allocate(
        self: &Arc<Self>,
        bytes: usize,
        share: BudgetShare,
        backing: Backing,
    ) -> Result<Box<BudgetedMemory>, AllocError> {
        let footprint = backing.compute_footprint(bytes);
        let reservation = self.try_reserve_within(footprint, self.get_ceiling(share)).ok_or(AllocError::AtLimit)?;
        let region = Region::new(bytes, backing).map_err(|_| AllocError::OutOfMemory)?;
        Ok(Box::new(BudgetedMemory { region, reservation }))
    }
}

/// An allocation that counts against a budget until it is dropped.
pub(crate) struct BudgetedMemory {
    pub region: Region,
    reservation: Reservation,
}

impl BudgetedMemory {
    pub fn is_reserved_from(&self, budget: &Arc<MemoryBudget>) -> bool {
        Arc::ptr_eq(&self.reservation.budget, budget)
    }
}

/// Bytes that count against a budget until this value is dropped.
pub(crate) struct Reservation {
    budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl Reservation {
    /// Returns the number of reserved bytes, which stay counted until they are passed to `MemoryBudget::release_bytes`.
    pub fn into_bytes(mut self) -> usize {
        std::mem::take(&mut self.bytes)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.release_bytes(self.bytes);
    }
}
