//! A hierarchical timer wheel that fires timers in exact order. Most timers are cancelled before they need sorting.
//! It is pure: the caller passes in the time.
//!
//! A timer with a distant deadline is stored in a *slot*, an unsorted list that is chosen by the highest base-64 digit
//! in which the deadline differs from `base_ns`. Inserting and cancelling it take a few stores. Shortly before its
//! start time a slot *cascades*: `base_ns` advances to that start time, and each of the slot's timers moves to a slot
//! of a lower level, or from level 0 to a heap. Only the heap's first timer fires, and only if no slot starts before
//! it. So the order holds across any jump of the clock.
//!
//! A cascade moves a few timers in each step, so that no step is long. It starts early enough to delay no timer.
//!
//! When a large wheel is nearly empty, its timers move to a new wheel, and the old nodes are freed incrementally.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::RETAINED_TIMERS;

/// A slot of level 0 spans `2^RESOLUTION_BITS` nanoseconds.
const RESOLUTION_BITS: u32 = 16;
const DIGIT_BITS: u32 = 6;
const DIGIT_MASK: u64 = (1 << DIGIT_BITS) - 1;
const LEVEL_COUNT: usize = 8;
/// The index in `links` of the head of the list that is cascading. The slots' heads precede it, and the timers' links
/// follow it.
const CASCADE_HEAD: u32 = (LEVEL_COUNT as u32) << DIGIT_BITS;
const FIRST_TIMER_INDEX: u32 = CASCADE_HEAD + 1;
const UNLINKED: u32 = u32::MAX;
/// Up to this many timers go directly to the heap. So a heartbeat causes no cascades, which would wake its stripe.
const MAX_DIRECT_TIMERS: usize = 16;
const MOVES_PER_STEP: usize = 32;
const NODES_FREED_PER_STEP: usize = 1024;
/// A slot cascades this long before its start time, for each timer that it could contain.
const LEAD_NS_PER_TIMER: u64 = 32;

/// Identifies a timer. Sequence numbers increase in insertion order, and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct TimerKey {
    sequence_number: u64,
    index: u32,
}

impl TimerKey {
    /// A key that matches no timer of any wheel.
    pub const NONE: Self = Self { sequence_number: 0, index: UNLINKED };
}

/// The sort key of timers: by deadline, and then by insertion order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FiringOrder {
    pub deadline: u64,
    sequence_number: u64,
}

impl FiringOrder {
    /// Returns a bound that sorts after every timer whose deadline is `deadline` or earlier.
    pub fn make_upper_bound(deadline: u64) -> Self {
        Self { deadline, sequence_number: u64::MAX }
    }
}

struct Node<T> {
    deadline: u64,
    /// `None` while the timer is firing. A free node may retain a value that needs no drop.
    value: Option<T>,
}

/// The data that a cancellation reads. It is separate from the nodes so that it stays in the cache. Lists are
/// circular, and a free node's `next` is the next free node.
#[derive(Clone, Copy)]
struct Link {
    /// Zero in a free node, and odd if the value needs a drop.
    sequence_number: u64,
    previous: u32,
    next: u32,
}

impl Link {
    fn make_empty_list(head: u32) -> Self {
        Self { sequence_number: 0, previous: head, next: head }
    }
}

/// The progress that [`Wheel::take_due_timer`] has made.
pub(super) enum WheelStep<T> {
    /// The timer is due. It stays pending until [`Wheel::reinsert`] or [`Wheel::remove`].
    Due { key: TimerKey, deadline: u64, value: T },
    /// Some timers have moved to a lower level or to the heap. The caller must call `take_due_timer` again.
    Cascaded,
}

/// The result of [`Wheel::remove`].
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Removal<T> {
    NotPending,
    /// Contains the value for the caller to drop, unless the timer is firing or its value needs no drop.
    Removed(Option<T>),
}

pub(super) struct Wheel<T> {
    nodes: Vec<Node<T>>,
    links: Vec<Link>,
    first_free_index: u32,
    pending_count: usize,
    last_sequence_number: u64,
    /// No slot contains an earlier deadline.
    base_ns: u64,
    /// For each level, a bit mask of the slots that may contain a timer.
    occupied_masks: [u64; LEVEL_COUNT],
    /// The level of the slot that is cascading.
    cascade_level: usize,
    /// Cancelled timers stay in the heap until they reach its root, or outnumber the pending timers.
    heap: BinaryHeap<Reverse<(u64, TimerKey)>>,
    /// Maps the sequence number of each timer that has moved from a larger wheel to its new index.
    moved_indices: BTreeMap<u64, u32>,
    /// The nodes of that larger wheel that have not been freed yet.
    retired_nodes: Vec<Node<T>>,
}

/// Returns the bit position, within a deadline, of the digit that selects a slot of `level`.
fn get_level_shift(level: usize) -> u32 {
    RESOLUTION_BITS + DIGIT_BITS * level as u32
}

impl<T> Wheel<T> {
    pub fn new() -> Self {
        Self {
            nodes: Vec::new(),
            links: Vec::new(),
            first_free_index: UNLINKED,
            pending_count: 0,
            last_sequence_number: 0,
            base_ns: 0,
            occupied_masks: [0; _],
            cascade_level: 0,
            heap: BinaryHeap::new(),
            moved_indices: BTreeMap::new(),
            retired_nodes: Vec::new(),
        }
    }

    #[inline(always)]
    fn get_node(&mut self, index: u32) -> &mut Node<T> {
        &mut self.nodes[(index - FIRST_TIMER_INDEX) as usize]
    }

    #[inline(always)]
    fn get_link(&mut self, index: u32) -> &mut Link {
        &mut self.links[index as usize]
    }

    #[inline(always)]
    fn is_pending(links: &[Link], key: TimerKey) -> bool {
        links.get(key.index as usize).is_some_and(|link| link.sequence_number == key.sequence_number)
    }

    /// Returns the new timer's key, and the time by which [`Self::take_due_timer`] must be called for that timer.
    #[inline(always)]
    pub fn insert(&mut self, deadline: u64, value: T, needs_drop: bool) -> (TimerKey, u64) {
        self.last_sequence_number += 2;
        self.insert_with_sequence_number(self.last_sequence_number | u64::from(needs_drop), deadline, value)
    }

    #[inline(always)]
    fn insert_with_sequence_number(&mut self, sequence_number: u64, deadline: u64, value: T) -> (TimerKey, u64) {
        if self.first_free_index == UNLINKED {
            self.add_free_node();
        }
        self.pending_count += 1;
        let key = TimerKey { sequence_number, index: self.first_free_index };

        self.first_free_index = self.get_link(key.index).next;
        self.get_link(key.index).sequence_number = key.sequence_number;
        // The old value needs no drop. It is not read, so that nothing waits for its cache line.
        std::mem::forget(std::mem::replace(self.get_node(key.index), Node { deadline, value: Some(value) }));
        let due_at = self.insert_in_slot(key, deadline);
        (key, due_at)
    }

    /// Must be called before [`Self::insert`]. Slots that were chosen by an outdated `base_ns` would cascade
    /// immediately, level by level.
    #[inline(always)]
    pub fn advance_base(&mut self, get_now_ns: impl FnOnce() -> u64) {
        if self.pending_count == MAX_DIRECT_TIMERS && self.find_earliest_list().is_none() {
            self.base_ns = self.base_ns.max(get_now_ns());
        }
    }

    #[cold]
    fn add_free_node(&mut self) {
        if self.links.is_empty() {
            self.links.extend((0..FIRST_TIMER_INDEX).map(Link::make_empty_list));
            // The extra capacity is for cancelled timers, which are removed lazily.
            self.heap.reserve(4 * MAX_DIRECT_TIMERS);
        }
        let index = u32::try_from(self.links.len()).ok().filter(|&index| index != UNLINKED);
        self.first_free_index = index.expect("too many timers: the index exceeds `u32::MAX - 1`");
        self.links.push(Link { sequence_number: 0, previous: UNLINKED, next: UNLINKED });
        self.nodes.push(Node { deadline: 0, value: None });
    }

    /// Inserts the timer in the slot for `deadline`, or in the heap if it needs no slot. Returns the time by which
    /// [`Self::take_due_timer`] must be called for it.
    #[inline(always)]
    fn insert_in_slot(&mut self, key: TimerKey, deadline: u64) -> u64 {
        if deadline < self.base_ns || self.pending_count <= MAX_DIRECT_TIMERS {
            self.insert_in_heap(key, deadline);
            return deadline;
        }
        let differing_bits = (deadline ^ self.base_ns) >> RESOLUTION_BITS;
        let level = ((differing_bits | 1).ilog2() / DIGIT_BITS) as usize;
        let high_digits = deadline >> get_level_shift(level);
        let digit = high_digits & DIGIT_MASK;
        let head = ((level as u32) << DIGIT_BITS) | digit as u32;
        self.occupied_masks[level] |= 1 << digit;

        let tail = std::mem::replace(&mut self.get_link(head).previous, key.index);
        self.get_link(tail).next = key.index;
        *self.get_link(key.index) = Link { sequence_number: key.sequence_number, previous: tail, next: head };
        self.compute_cascade_time(high_digits << get_level_shift(level))
    }

    #[inline(never)]
    fn insert_in_heap(&mut self, key: TimerKey, deadline: u64) {
        if self.heap.len() > 2 * self.pending_count + MAX_DIRECT_TIMERS {
            self.heap.retain(|&Reverse((_, key))| Self::is_pending(&self.links, key));
        }
        self.get_link(key.index).previous = UNLINKED;
        self.heap.push(Reverse((deadline, key)));
    }

    #[inline(always)]
    fn compute_cascade_time(&self, slot_start_ns: u64) -> u64 {
        slot_start_ns.saturating_sub(self.pending_count as u64 * LEAD_NS_PER_TIMER)
    }

    #[inline(always)]
    fn unlink_node(&mut self, index: u32) {
        let Link { previous, next, .. } = *self.get_link(index);
        if previous != UNLINKED {
            self.get_link(previous).next = next;
            self.get_link(next).previous = previous;
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, mut key: TimerKey) -> Removal<T> {
        if !Self::is_pending(&self.links, key) {
            let Some(moved_key) = self.find_moved_key(key) else { return Removal::NotPending };
            key = moved_key;
        }
        self.unlink_node(key.index);
        self.get_link(key.index).next = std::mem::replace(&mut self.first_free_index, key.index);
        self.pending_count -= 1;
        self.get_link(key.index).sequence_number = 0;
        let needs_drop = key.sequence_number % 2 == 1;
        Removal::Removed(if needs_drop { self.get_node(key.index).value.take() } else { None })
    }

    /// Returns the current key of a pending timer that was inserted in a larger wheel.
    #[inline(never)]
    fn find_moved_key(&self, TimerKey { sequence_number, .. }: TimerKey) -> Option<TimerKey> {
        let key = TimerKey { sequence_number, index: *self.moved_indices.get(&sequence_number)? };
        Self::is_pending(&self.links, key).then_some(key)
    }

    /// Frees some of the memory that is left from an earlier peak, and returns whether there was any. No timer may be
    /// firing.
    pub fn release_memory(&mut self) -> bool {
        if self.retired_nodes.is_empty() {
            if self.nodes.len() <= RETAINED_TIMERS || self.pending_count > self.nodes.len() / 8 {
                return false;
            }
            self.move_to_smaller_wheel();
        }
        self.retired_nodes.truncate(self.retired_nodes.len().saturating_sub(NODES_FREED_PER_STEP));
        self.retired_nodes.shrink_to_fit();
        true
    }

    #[cold]
    fn move_to_smaller_wheel(&mut self) {
        let new_wheel = Self { last_sequence_number: self.last_sequence_number, base_ns: self.base_ns, ..Self::new() };
        let Self { mut nodes, links, pending_count, .. } = std::mem::replace(self, new_wheel);
        let entries = nodes.iter_mut().zip(&links[FIRST_TIMER_INDEX as usize..]);
        for (node, link) in entries.filter(|(_, link)| link.sequence_number != 0).take(pending_count) {
            let value = node.value.take().expect("no timer is firing during `release_memory`");
            let (key, _) = self.insert_with_sequence_number(link.sequence_number, node.deadline, value);
            self.moved_indices.insert(key.sequence_number, key.index);
        }
        self.retired_nodes = nodes;
    }

    /// Gives a firing timer a new `deadline`. Returns `value` as the error if the timer has been removed.
    pub fn reinsert(&mut self, key: TimerKey, deadline: u64, value: T) -> Result<(), T> {
        if !Self::is_pending(&self.links, key) {
            return Err(value);
        }
        *self.get_node(key.index) = Node { deadline, value: Some(value) };
        self.insert_in_slot(key, deadline);
        Ok(())
    }

    /// Removes every timer, and returns the values for the caller to drop. Their keys never become valid again.
    pub fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        let empty_wheel = Self { last_sequence_number: self.last_sequence_number, ..Self::new() };
        let Self { nodes, links, .. } = std::mem::replace(self, empty_wheel);
        let entries = nodes.into_iter().zip(links.into_iter().skip(FIRST_TIMER_INDEX as usize));
        entries.filter(|(_, link)| link.sequence_number != 0).filter_map(|(node, _)| node.value)
    }

    /// Returns the index of the first timer in the list at `head`, or `None` if that list is empty.
    fn get_first_index(&self, head: u32) -> Option<u32> {
        self.links.get(head as usize).map(|link| link.next).filter(|&index| index != head)
    }

    /// Returns the head and the start time of the earliest list that contains a timer.
    fn find_earliest_list(&mut self) -> Option<(u32, u64)> {
        if self.get_first_index(CASCADE_HEAD).is_some() {
            return Some((CASCADE_HEAD, self.base_ns));
        }
        for level in 0..LEVEL_COUNT {
            while self.occupied_masks[level] != 0 {
                let digit = self.occupied_masks[level].trailing_zeros();
                let head = ((level as u32) << DIGIT_BITS) | digit;
                if self.get_first_index(head).is_some() {
                    let shift = get_level_shift(level);
                    let high_digits = ((self.base_ns >> shift) & !DIGIT_MASK) | u64::from(digit);
                    return Some((head, high_digits << shift));
                }
                self.occupied_masks[level] &= !(1 << digit);
            }
        }
        None
    }

    /// Discards cancelled timers from the heap's root, and returns the deadline and key of the first pending one.
    fn peek_heap(&mut self) -> Option<(u64, TimerKey)> {
        loop {
            let &Reverse((deadline, key)) = self.heap.peek()?;
            if Self::is_pending(&self.links, key) {
                return Some((deadline, key));
            }
            self.heap.pop();
        }
    }

    /// Returns the time from which [`Self::take_due_timer`] can make progress.
    pub fn get_next_due_time(&mut self) -> Option<u64> {
        let cascade_time = self.find_earliest_list().map(|(_, start_ns)| self.compute_cascade_time(start_ns));
        let heap_deadline = self.peek_heap().map(|(deadline, _)| deadline);
        cascade_time.into_iter().chain(heap_deadline).min()
    }

    /// Allocates the sort key of a new timer that is stored outside the wheel.
    pub fn allocate_firing_order(&mut self, deadline: u64) -> FiringOrder {
        self.last_sequence_number += 2;
        FiringOrder { deadline, sequence_number: self.last_sequence_number }
    }

    /// Takes the first timer if it sorts before `end`, or else performs one step of a cascade that is due. The deadline
    /// of `end` must have passed. Returns `None` if there is nothing to do.
    pub fn take_due_timer(&mut self, end: FiringOrder) -> Option<WheelStep<T>> {
        let earliest_list = self.find_earliest_list();
        if let Some((deadline, key)) = self.peek_heap()
            && (FiringOrder { deadline, sequence_number: key.sequence_number }) < end
            && earliest_list.is_none_or(|(_, start_ns)| deadline < start_ns)
        {
            self.heap.pop();
            return Some(WheelStep::Due { key, deadline, value: self.get_node(key.index).value.take()? });
        }

        let (head, start_ns) = earliest_list?;
        if self.compute_cascade_time(start_ns) > end.deadline {
            return None;
        }
        if head != CASCADE_HEAD {
            self.begin_cascade(head, start_ns);
        }
        for _ in 0..MOVES_PER_STEP {
            let Some(index) = self.get_first_index(CASCADE_HEAD) else { break };
            self.unlink_node(index);
            let deadline = self.get_node(index).deadline;
            let key = TimerKey { sequence_number: self.get_link(index).sequence_number, index };
            if self.cascade_level == 0 {
                self.insert_in_heap(key, deadline);
            } else {
                self.insert_in_slot(key, deadline);
            }
        }
        Some(WheelStep::Cascaded)
    }

    /// Moves the whole list at `head` to `CASCADE_HEAD`, and advances `base_ns` to the slot's start time.
    fn begin_cascade(&mut self, head: u32, start_ns: u64) {
        let head_link = std::mem::replace(self.get_link(head), Link::make_empty_list(head));
        *self.get_link(CASCADE_HEAD) = head_link;
        self.get_link(head_link.next).previous = CASCADE_HEAD;
        self.get_link(head_link.previous).next = CASCADE_HEAD;
        self.base_ns = start_ns;
        self.cascade_level = (head >> DIGIT_BITS) as usize;
    }
}
