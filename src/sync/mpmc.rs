//! A bounded multi-producer, multi-consumer queue in which a consumer never waits for a producer.
//!
//! It is Vyukov's array queue with one addition. A producer claims a position at the tail, writes that slot, and then
//! publishes it. If the producer is preempted in between, the slot is a *gap*. A consumer that finds a gap at the head,
//! and a full slot after it, marks the gap as skipped and continues. The producer then fails to publish, moves its
//! value out of the slot, and pushes it again.
//!
//! ```text
//! Empty(p) --the producer publishes--> Full(p) -----a consumer takes the value-----> Empty(p + cycle_length)
//!     '------a consumer skips it-----> Skipped(p) --the producer takes the value---> Empty(p + cycle_length)
//! ```
//!
//! A preempted thread owns its slot until it runs again. If the tail wraps around to that slot first, `push` treats
//! the queue as full.

use std::collections::TryReserveError;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::primitives::{AtomicU64, UnsafeCell, debug_assert_outside_loom};

// A slot's state is its position plus `EMPTY`, `FULL` or `SKIPPED`.
const EMPTY: u64 = 0;
const FULL: u64 = 1;
const SKIPPED: u64 = 2;
/// The difference between the positions of adjacent slots.
const POSITION_STEP: u64 = 4;

/// It is aligned so that a value of up to 56 bytes shares one cache line with its state.
#[repr(C, align(64))]
struct Slot<T> {
    state: AtomicU64,
    value: UnsafeCell<MaybeUninit<T>>,
}

impl<T> Slot<T> {
    #[inline(always)]
    fn load_state(&self) -> u64 {
        // Acquire: pairs with the Release in `Mpmc::publish_value` and in `Mpmc::take_value`, after which the previous
        // access to `value` is complete.
        self.state.load(Acquire)
    }
}

pub(crate) struct Mpmc<T> {
    // Relaxed, for `head` and `tail`: they only assign positions to threads. The slots' states synchronise the values.
    head: CachePadded<AtomicU64>,
    tail: CachePadded<AtomicU64>,
    slots: Box<[Slot<T>]>,
    /// The difference between successive positions of one slot. It is a power of two, so indexing needs no division.
    cycle_length: u64,
}

// SAFETY: one thread at a time accesses a slot's value: the producer that claimed its position at the tail, and then
// the consumer that claimed it at the head.
unsafe impl<T: Send> Sync for Mpmc<T> {}

impl<T> Mpmc<T> {
    pub fn new(capacity: usize) -> Result<Self, TryReserveError> {
        assert!(capacity > 0, "`capacity` is 0; it must be at least 1");
        let mut slots = Vec::new();
        slots.try_reserve_exact(capacity)?;
        slots.extend((0..capacity as u64).map(|index| Slot {
            state: AtomicU64::new(index * POSITION_STEP),
            value: UnsafeCell::new(MaybeUninit::uninit()),
        }));
        let cycle_length = capacity.next_power_of_two() as u64 * POSITION_STEP;
        Ok(Self { head: CachePadded::default(), tail: CachePadded::default(), slots: slots.into(), cycle_length })
    }

    #[inline(always)]
    fn get_slot_index(&self, position: u64) -> usize {
        ((position & (self.cycle_length - 1)) / POSITION_STEP) as usize
    }

    #[inline(always)]
    fn get_slot(&self, position: u64) -> &Slot<T> {
        &self.slots[self.get_slot_index(position)]
    }

    #[inline(always)]
    fn get_next_position(&self, position: u64) -> u64 {
        if self.get_slot_index(position) + 1 < self.slots.len() {
            position + POSITION_STEP
        } else {
            (position | (self.cycle_length - 1)) + 1
        }
    }

    /// Returns `Err(value)` if the queue is full.
    #[inline(always)]
    pub fn push(&self, mut value: T) -> Result<(), T> {
        loop {
            let Some(position) = self.claim_position() else { return Err(value) };
            // SAFETY: `claim_position` has just returned `position`.
            match unsafe { self.publish_value(position, value) } {
                Ok(()) => return Ok(()),
                Err(skipped_value) => value = skipped_value,
            }
        }
    }

    /// Advances the tail, and returns its previous position. Returns `None` if the queue is full.
    #[inline(always)]
    fn claim_position(&self) -> Option<u64> {
        loop {
            let tail = self.tail.load(Relaxed);
            if self.get_slot(tail).load_state() < tail + EMPTY {
                return None;
            }
            if self.tail.compare_exchange(tail, self.get_next_position(tail), Relaxed, Relaxed).is_ok() {
                return Some(tail);
            }
        }
    }

    /// Returns `Err(value)` if a consumer has skipped `position`.
    ///
    /// # Safety
    /// `claim_position` returned `position` to the caller, which has not published it yet.
    #[inline(always)]
    unsafe fn publish_value(&self, position: u64, value: T) -> Result<(), T> {
        let slot = self.get_slot(position);
        debug_assert_outside_loom!(position < self.tail.load(Relaxed), "position {position} has not been claimed");
        debug_assert_outside_loom!(
            [position + EMPTY, position + SKIPPED].contains(&slot.state.load(Relaxed)),
            "position {position} has already been published"
        );
        // SAFETY: the caller owns the slot until it is `FULL`. A consumer that skips it does not access the value.
        slot.value.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        // Release: pairs with the Acquire in `Slot::load_state`.
        match slot.state.compare_exchange(position + EMPTY, position + FULL, Release, Relaxed) {
            Ok(_) => Ok(()),
            // SAFETY: the slot is `SKIPPED`, so the caller still owns the value that was just written.
            Err(_) => Err(unsafe { self.take_value(slot, position) }),
        }
    }

    /// Moves the value out of `slot`, and marks the slot as empty for the next cycle.
    ///
    /// # Safety
    /// `slot` holds a value for `position`, and the caller owns that value.
    #[inline(always)]
    unsafe fn take_value(&self, slot: &Slot<T>, position: u64) -> T {
        debug_assert!(std::ptr::eq(slot, self.get_slot(position)), "`slot` is not the slot of position {position}");
        debug_assert_outside_loom!(
            [position + FULL, position + SKIPPED].contains(&slot.state.load(Relaxed)),
            "position {position} holds no value"
        );
        // SAFETY: guaranteed by the caller.
        let value = slot.value.with(|cell| unsafe { cell.read().assume_init() });
        // Release: pairs with the Acquire in `Slot::load_state`, so the next cycle's write happens after this read.
        slot.state.store(position + self.cycle_length + EMPTY, Release);
        value
    }

    /// Removes the oldest published value.
    #[inline(always)]
    pub fn pop(&self) -> Option<T> {
        loop {
            let head = self.head.load(Relaxed);
            let slot = self.get_slot(head);
            let state = slot.load_state();
            if state == head + EMPTY && self.has_value_after(head) {
                // Relaxed: no value is transferred. The next iteration handles both `SKIPPED` and `FULL`.
                let _ = slot.state.compare_exchange(state, head + SKIPPED, Relaxed, Relaxed);
            } else if state <= head + EMPTY {
                return None;
            } else if self.head.compare_exchange(head, self.get_next_position(head), Relaxed, Relaxed).is_ok()
                && state == head + FULL
            {
                // SAFETY: the slot is `FULL`, and this thread has claimed its position at the head.
                return Some(unsafe { self.take_value(slot, head) });
            }
        }
    }

    /// Returns whether `pop` can make progress. It returns false if the queue contains only gaps.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        let head = self.head.load(Relaxed);
        self.get_slot(head).load_state() > head + EMPTY || self.has_value_after(head)
    }

    /// Returns whether any slot between `head`, exclusive, and the tail is `FULL`.
    #[inline(always)]
    fn has_value_after(&self, head: u64) -> bool {
        let tail = self.tail.load(Relaxed);
        let first_position = self.get_next_position(head);
        std::iter::successors(Some(first_position), |&position| Some(self.get_next_position(position)))
            .take_while(|&position| position < tail)
            .any(|position| self.get_slot(position).load_state() == position + FULL)
    }

    /// Returns the number of values, including those whose `push` is in progress.
    pub fn len(&self) -> usize {
        let count_positions_before = |position: u64| {
            position / self.cycle_length * self.slots.len() as u64 + self.get_slot_index(position) as u64
        };
        // The tail is loaded first, so that a value that is pushed and popped between the two loads is not counted.
        let pushed_count = count_positions_before(self.tail.load(Relaxed));
        let popped_count = count_positions_before(self.head.load(Relaxed));
        pushed_count.saturating_sub(popped_count) as usize
    }

    pub fn is_full(&self) -> bool {
        self.len() >= self.slots.len()
    }
}

impl<T> Drop for Mpmc<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

#[cfg(all(test, not(striped_loom)))]
mod tests {
    use super::*;
    use std::collections::VecDeque;

    #[test]
    fn preempted_producers_neither_block_nor_lose_values() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let queue = Mpmc::new(random.usize(1..12)).unwrap();
            let mut published_positions = VecDeque::new();
            // Each belongs to a simulated producer that is preempted between its claim and its publish.
            let mut claimed_positions = Vec::new();
            for _ in 0..500 {
                match random.u8(..5) {
                    0 | 1 => match queue.claim_position() {
                        Some(position) => claimed_positions.push(position),
                        None => assert!(!claimed_positions.is_empty() || queue.is_full(), "seed {seed}"),
                    },
                    2 | 3 if !claimed_positions.is_empty() => {
                        let position = claimed_positions.swap_remove(random.usize(..claimed_positions.len()));
                        // SAFETY: `position` was claimed, and its removal from the list prevents a second publish.
                        match unsafe { queue.publish_value(position, Box::new(position)) } {
                            Ok(()) => {
                                let index = published_positions.partition_point(|&other| other < position);
                                published_positions.insert(index, position);
                            }
                            Err(skipped_value) => assert_eq!(*skipped_value, position, "seed {seed}"),
                        }
                    }
                    _ => {
                        assert_eq!(queue.is_ready(), !published_positions.is_empty(), "seed {seed}");
                        assert_eq!(queue.pop().map(|value| *value), published_positions.pop_front(), "seed {seed}");
                    }
                }
            }
        }
    }
}
