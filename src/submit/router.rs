//! The decisions that a submit makes before it reaches a lane: its stripe, and its fast path.

use std::sync::Arc;

use super::key::sealed::{Address, Addressable};
use super::table::RoutingTable;
use crate::error::ErrorKind;
use crate::os::prevent_conditional_move;

/// Where a submit's fast path is, and which records it writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FastPath {
    /// It is inlined into the caller. Records have no stamp, and there is no routing table.
    Inlined,
    /// It is in a function. Records have no stamp.
    Bare,
    /// It is in a function. A call and one more copy of a task cost little compared with reading the clock.
    Stamped,
}

/// Each `Producer` has a copy, so that it does not have to follow a pointer.
#[derive(Clone)]
pub(crate) struct Router {
    pub(super) stripe_count: usize,
    table: Option<Arc<RoutingTable>>,
    /// It is `false` if the executor has one stripe and no table.
    needs_hash: bool,
    pub(super) fast_path: FastPath,
}

impl Router {
    pub fn new(table: Option<Arc<RoutingTable>>, stripe_count: usize, are_records_bare: bool) -> Self {
        let fast_path = match (are_records_bare, &table) {
            (true, None) => FastPath::Inlined,
            (true, Some(_)) => FastPath::Bare,
            (false, _) => FastPath::Stamped,
        };
        Self { stripe_count, needs_hash: stripe_count > 1 || table.is_some(), table, fast_path }
    }

    #[inline(always)]
    pub(super) fn compute_address(&self, key: &impl Addressable) -> Address {
        key.compute_address(self.needs_hash)
    }

    /// Returns the stripe of `address` in an executor that has no table.
    #[inline(always)]
    pub(super) fn compute_stripe(&self, address: Address) -> usize {
        if !self.needs_hash {
            return 0;
        }
        // With a branch, the compiler skips all the arithmetic for a single stripe.
        prevent_conditional_move();
        address.into_stripe_index(self.stripe_count)
    }

    /// Returns the stripe of `address`, or `None` if the table has not assigned it one yet.
    #[inline(always)]
    pub(super) fn find_known_stripe(&self, address: Address) -> Option<usize> {
        match (&self.table, address) {
            (Some(table), Address::Hash(hash)) => {
                // This only moves the lookup out of the cache lines of the default path.
                std::hint::cold_path();
                table.find_known_stripe(hash)
            }
            _ => Some(self.compute_stripe(address)),
        }
    }

    #[inline(always)]
    pub(super) fn get_or_assign_stripe(&self, address: Address) -> Result<usize, ErrorKind> {
        match (&self.table, address) {
            (Some(table), Address::Hash(hash)) => table.get_or_assign_stripe(hash),
            _ => Ok(self.compute_stripe(address)),
        }
    }
}
