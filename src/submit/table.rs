//! The routing table, for `Routing::Table` and for dedicated keys. It identifies a key by its 64-bit hash.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, PoisonError};

use super::hash::map_hash_to_index;
use crate::config::Routing;
use crate::error::{Error, ErrorKind};

const MAX_KEYS: usize = 1 << 24;
/// The lookup of any other key then nearly always finds a vacant slot, so the CPU predicts its branch.
const SLOTS_PER_DEDICATED_KEY: usize = 32;

#[derive(Default)]
struct Slot {
    hash: AtomicU64,
    /// The stripe index plus one, or zero if the slot is vacant.
    encoded_stripe: AtomicU32,
}

/// An open-addressing hash table that is at most half full. Entries are never changed or removed, so a lookup needs no
/// lock.
pub(crate) struct RoutingTable {
    slots: Box<[Slot]>,
    /// The number of keys that may be assigned. If it is zero, the keys that are not dedicated are routed by hash.
    max_keys: usize,
    /// The stripes that are not dedicated to any key.
    shared_stripes: Vec<usize>,
    /// The number of keys that have been assigned in round-robin order. The lock is held while a key is inserted.
    assigned_count: Mutex<usize>,
}

impl RoutingTable {
    /// Returns `None` if hashing alone is sufficient. `dedicated_keys` holds pairs of a key's hash and a stripe index.
    pub fn new(routing: Routing, dedicated_keys: &[(u64, usize)], stripe_count: usize) -> Result<Option<Self>, Error> {
        let max_keys = match routing {
            Routing::Hash if dedicated_keys.is_empty() => return Ok(None),
            Routing::Hash => 0,
            Routing::Table { max_keys: max_keys @ 1..=MAX_KEYS } => max_keys,
            Routing::Table { max_keys } => {
                return Err(Error::new_invalid(format!("`max_keys` is {max_keys}; it must be from 1 to {MAX_KEYS}")));
            }
        };
        let mut is_shared = vec![true; stripe_count];
        for &(_, stripe) in dedicated_keys {
            if stripe >= stripe_count {
                return Err(make_stripe_index_error("dedicate", stripe, stripe_count));
            }
            is_shared[stripe] = false;
        }

        let slot_count = (2 * max_keys + SLOTS_PER_DEDICATED_KEY * dedicated_keys.len()).next_power_of_two();
        let mut slots = Vec::new();
        if slots.try_reserve_exact(slot_count).is_err() {
            let message = format!("cannot allocate the routing table; decrease `max_keys` from {max_keys}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        slots.resize_with(slot_count, Slot::default);
        let table = Self {
            slots: slots.into(),
            max_keys,
            shared_stripes: (0..stripe_count).filter(|&stripe| is_shared[stripe]).collect(),
            assigned_count: Mutex::new(0),
        };
        if table.shared_stripes.is_empty() {
            return Err(Error::new_invalid("`dedicate` leaves no stripe for the other keys; increase `stripes`"));
        }

        for &(hash, stripe) in dedicated_keys {
            match table.find_stripe(hash) {
                Err(vacant_slot) => vacant_slot.store_entry(hash, stripe),
                Ok(existing_stripe) if existing_stripe == stripe => {}
                Ok(existing_stripe) => {
                    let message = format!("`dedicate` gives one key two stripes, {existing_stripe} and {stripe}");
                    return Err(Error::new_invalid(message));
                }
            }
        }
        Ok(Some(table))
    }

    /// Returns the stripe of `hash`, or the vacant slot in which `hash` would be inserted.
    #[inline(always)]
    fn find_stripe(&self, hash: u64) -> Result<usize, &Slot> {
        let mut index = map_hash_to_index(hash, self.slots.len());
        loop {
            let slot = &self.slots[index];
            // Acquire: pairs with the Release in `Slot::store_entry`, which stores the hash first.
            match slot.encoded_stripe.load(Acquire) {
                0 => return Err(slot),
                encoded_stripe if slot.hash.load(Relaxed) == hash => return Ok(encoded_stripe as usize - 1),
                _ => index = (index + 1) & (self.slots.len() - 1),
            }
        }
    }

    /// Returns `None` if `hash` is new, and the table must assign it a stripe.
    #[inline(always)]
    pub fn find_known_stripe(&self, hash: u64) -> Option<usize> {
        match self.find_stripe(hash) {
            Ok(stripe) => Some(stripe),
            Err(_) if self.max_keys == 0 => {
                Some(self.shared_stripes[map_hash_to_index(hash, self.shared_stripes.len())])
            }
            Err(_) => None,
        }
    }

    #[inline]
    pub fn get_or_assign_stripe(&self, hash: u64) -> Result<usize, ErrorKind> {
        self.find_known_stripe(hash).map_or_else(|| self.assign_stripe(hash), Ok)
    }

    #[cold]
    fn assign_stripe(&self, hash: u64) -> Result<usize, ErrorKind> {
        let mut assigned_count = self.assigned_count.lock().unwrap_or_else(PoisonError::into_inner);
        // Another thread may have inserted `hash` before this one took the lock.
        let vacant_slot = match self.find_stripe(hash) {
            Ok(stripe) => return Ok(stripe),
            Err(vacant_slot) => vacant_slot,
        };
        if *assigned_count == self.max_keys {
            return Err(ErrorKind::TooManyKeys);
        }
        let stripe = self.shared_stripes[*assigned_count % self.shared_stripes.len()];
        *assigned_count += 1;
        vacant_slot.store_entry(hash, stripe);
        Ok(stripe)
    }
}

impl Slot {
    fn store_entry(&self, hash: u64, stripe: usize) {
        self.hash.store(hash, Relaxed);
        // Release: pairs with the Acquire in `RoutingTable::find_stripe`.
        self.encoded_stripe.store(stripe as u32 + 1, Release);
    }
}

/// Returns the error for an index `stripe` that is out of range, and that was passed to the method `method_name`.
pub(crate) fn make_stripe_index_error(method_name: &str, stripe: usize, stripe_count: usize) -> Error {
    Error::new_invalid(format!("`{method_name}` names stripe {stripe}, but the valid indices are 0..{stripe_count}"))
}
