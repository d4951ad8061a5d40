//! Compares the wheel with a sorted list, and checks its memory use.

use super::*;

/// Values of the parameter `needs_drop` of `Wheel::insert`.
const NEEDS_DROP: bool = true;
const NEEDS_NO_DROP: bool = false;

/// Applies random operations to a wheel and to a sorted list. Each timer's value is its deadline.
struct ModelCheck {
    seed: u64,
    random: fastrand::Rng,
    wheel: Wheel<u64>,
    /// The deadline and key of each pending timer, in firing order.
    model: Vec<(u64, TimerKey)>,
    /// The keys of all timers, including those that are no longer pending.
    issued_keys: Vec<TimerKey>,
    now: u64,
    max_delay_bits: u32,
    fired_count: usize,
}

impl ModelCheck {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let now = random.u64(..1 << 50);
        let max_delay_bits = random.u32(8..50);
        Self {
            seed,
            random,
            wheel: Wheel::new(),
            model: Vec::new(),
            issued_keys: Vec::new(),
            now,
            max_delay_bits,
            fired_count: 0,
        }
    }

    fn generate_delay(&mut self) -> u64 {
        self.random.u64(..1 << self.max_delay_bits) >> self.random.u32(..12)
    }

    fn get_first_deadline(&self) -> Option<u64> {
        self.model.first().map(|&(deadline, _)| deadline)
    }

    /// Some deadlines equal that of another timer, are in the past, or are in the far future.
    fn insert_timer(&mut self) {
        let random = &mut self.random;
        let tied_deadline = random.choice(&self.model).map(|&(deadline, _)| deadline).filter(|_| random.u8(..4) == 0);
        let extreme_deadline = random.choice([self.now / 2, u64::MAX]).filter(|_| random.u8(..50) == 0);
        let usual_deadline = self.now + self.generate_delay();
        let deadline = tied_deadline.or(extreme_deadline).unwrap_or(usual_deadline);

        self.wheel.advance_base(|| self.now);
        let (key, due_at) = self.wheel.insert(deadline, deadline, NEEDS_DROP);
        assert!(due_at <= deadline);
        let position = self.model.partition_point(|&(other_deadline, _)| other_deadline <= deadline);
        self.model.insert(position, (deadline, key));
        self.issued_keys.push(key);
    }

    fn cancel_timer(&mut self) {
        let Some(&key) = self.random.choice(&self.issued_keys) else { return };
        let expected = match self.model.iter().position(|&(_, other_key)| other_key == key) {
            Some(position) => {
                let (deadline, _) = self.model.remove(position);
                Removal::Removed(Some(deadline))
            }
            None => Removal::NotPending,
        };
        assert_eq!(self.wheel.remove(key), expected, "seed {}", self.seed);
    }

    /// Calls `take_due_timer` once. A timer that fires is then either removed or reinserted.
    fn step_wheel(&mut self) {
        let now = self.now;
        let was_due = self.wheel.get_next_due_time().is_some_and(|due_at| due_at <= now);
        let step = self.wheel.take_due_timer(FiringOrder::make_upper_bound(now));
        assert_eq!(step.is_some(), was_due, "seed {}", self.seed);
        assert!(was_due || self.get_first_deadline().is_none_or(|deadline| deadline > now), "seed {}", self.seed);

        let Some(WheelStep::Due { key, deadline, value }) = step else { return };
        assert_eq!((deadline, key), self.model.remove(0), "seed {}", self.seed);
        assert_eq!(value, deadline, "seed {}", self.seed);
        assert!(deadline <= now, "seed {}", self.seed);
        self.fired_count += 1;
        if self.random.bool() {
            assert_eq!(self.wheel.remove(key), Removal::Removed(None));
        } else {
            let next_deadline = now + self.generate_delay();
            self.wheel.reinsert(key, next_deadline, next_deadline).unwrap();
            let entry = (next_deadline, key);
            let position = self.model.partition_point(|&other_entry| other_entry < entry);
            self.model.insert(position, entry);
        }
    }

    /// Returns the number of timers that fired.
    fn run_operations(mut self) -> usize {
        for _ in 0..2000 {
            match self.random.u8(..20) {
                0..12 => self.insert_timer(),
                12..17 => self.cancel_timer(),
                17 => self.now += self.generate_delay() >> self.random.u32(..8),
                _ => {
                    // The last step may leave a cascade unfinished.
                    for _ in 0..self.random.usize(1..30) {
                        self.step_wheel();
                    }
                }
            }
            assert_eq!(self.wheel.pending_count, self.model.len(), "seed {}", self.seed);
            assert!(self.wheel.get_next_due_time() <= self.get_first_deadline(), "seed {}", self.seed);
        }
        assert_eq!(self.wheel.take_all().count(), self.model.len());
        self.fired_count
    }
}

#[test]
fn timers_fire_and_are_cancelled_as_in_a_sorted_list() {
    let fired_count: usize = (0..100).map(|seed| ModelCheck::new(seed).run_operations()).sum();
    assert!(fired_count > 20_000);
}

#[test]
fn a_burst_of_distant_timers_causes_no_early_cascade() {
    let mut wheel = Wheel::new();
    let now = (1 << 58) + 12_345;
    for offset_ns in 0..1000 {
        wheel.advance_base(|| now);
        wheel.insert(now + 30_000_000_000 + offset_ns, (), NEEDS_NO_DROP);
    }
    assert!(wheel.get_next_due_time() > Some(now + 10_000_000_000));
}

#[test]
fn timers_keep_their_order_and_keys_when_the_wheel_shrinks() {
    let mut wheel = Wheel::new();
    let mut keys = Vec::new();
    for index in 0..40_000 {
        let (key, _) = wheel.insert((40_000 - index) << 20, index, NEEDS_DROP);
        keys.push(key);
    }
    for (index, &key) in keys.iter().enumerate() {
        if index % 1000 != 999 {
            wheel.remove(key);
        }
    }
    while wheel.release_memory() {}
    assert_eq!(wheel.nodes.len(), 40);
    assert_eq!(wheel.retired_nodes.capacity(), 0);
    assert_eq!(wheel.remove(keys[0]), Removal::NotPending);
    assert_eq!(wheel.remove(keys[1999]), Removal::Removed(Some(1999)));
    assert_eq!(wheel.remove(keys[1999]), Removal::NotPending);

    let mut fired_indices = Vec::new();
    while let Some(step) = wheel.take_due_timer(FiringOrder::make_upper_bound(u64::MAX)) {
        if let WheelStep::Due { key, value, .. } = step {
            wheel.remove(key);
            fired_indices.push(value);
        }
    }
    fired_indices.reverse();
    assert_eq!(fired_indices, Vec::from_iter((999..40_000).step_by(1000).filter(|&index| index != 1999)));
}

#[test]
fn cancelled_timers_do_not_accumulate() {
    let mut wheel = Wheel::new();
    wheel.insert(1, (), NEEDS_NO_DROP);
    for deadline in 2..10_000 {
        let (key, _) = wheel.insert(deadline, (), NEEDS_NO_DROP);
        wheel.remove(key);
    }
    assert_eq!(wheel.nodes.len(), 2);
    assert!(wheel.heap.len() < 2 * MAX_DIRECT_TIMERS);
}
