//! A seeded property test of one lane on one thread, with records of mixed sizes that wrap around the ring.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use super::*;
use crate::admission::AdmissionOptions;
use crate::config::{Order, Timing};
use crate::metrics::{Counters, Meter};
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::os::memory::Backing;
use crate::sync::{Doorbell, Signals};
use crate::task::Task;

/// The stripe's state: the ids of the tasks that have run, in order.
type ExecutedIds = Vec<u32>;

// The bits of `TestTask::FEATURES`.
const PLAIN: u8 = 0;
const WITH_HINT: u8 = 1;
const WITH_SLICE: u8 = 2;

/// A task with `N` bytes of verifiable data and the alignment of `A`.
struct TestTask<const N: usize, A, const FEATURES: u8> {
    pattern: [u8; N],
    id: u32,
    _alignment: [A; 0],
    /// Its reference count shows how many tasks have not been dropped.
    _drop_token: Arc<()>,
}

fn generate_pattern(seed: u32) -> impl Iterator<Item = u8> {
    (0..).map(move |index: u32| (seed * 31 + index) as u8)
}

/// The contents depend on `length`, so that the task can detect a wrong length.
fn generate_slice(task_id: u32, length: usize) -> Vec<u8> {
    generate_pattern(task_id + length as u32).take(length).collect()
}

thread_local!(static HINT_COUNT: Cell<u64> = const { Cell::new(0) });

impl<const N: usize, A: Send + 'static, const FEATURES: u8> TestTask<N, A, FEATURES> {
    fn assert_intact_and_in_order(&self, executed_ids: &[u32]) {
        assert!(std::ptr::from_ref(self).is_aligned());
        assert!(self.pattern.into_iter().eq(generate_pattern(self.id).take(N)));
        assert!(executed_ids.last() < Some(&self.id));
    }
}

impl<const N: usize, A: Send + 'static, const FEATURES: u8> Task<ExecutedIds> for TestTask<N, A, FEATURES> {
    type Closure = Self;

    const LOOKS_AHEAD: bool = FEATURES & WITH_HINT != 0;
    const TAKES_BYTES: bool = FEATURES & WITH_SLICE != 0;

    fn run(self, executed_ids: &mut ExecutedIds) {
        self.assert_intact_and_in_order(executed_ids);
        executed_ids.push(self.id);
    }

    fn run_with_bytes(self, executed_ids: &mut ExecutedIds, bytes: &[u8]) {
        assert_eq!(bytes, generate_slice(self.id, bytes.len()));
        self.run(executed_ids);
    }

    fn into_closure(self) -> Self {
        self
    }

    fn look_ahead(&self, executed_ids: &ExecutedIds, bytes: &[u8], _: crate::Hop) -> bool {
        assert_eq!(bytes, generate_slice(self.id, bytes.len()));
        self.assert_intact_and_in_order(executed_ids);
        HINT_COUNT.set(HINT_COUNT.get() + 1);
        true
    }
}

#[repr(align(64))]
struct CacheLineAligned;
#[repr(align(4096))]
struct PageAligned;

#[derive(Clone, Copy)]
struct PushOptions<'a> {
    task_id: u32,
    block_bytes: usize,
    drop_token: &'a Arc<()>,
    is_batch: bool,
}

/// Tries both fast paths and then the slow path. Returns whether the task was accepted.
fn try_push<const N: usize, A: Send + 'static, const FEATURES: u8>(
    writer: &mut Writer<ExecutedIds>,
    PushOptions { task_id, block_bytes, drop_token, is_batch }: PushOptions<'_>,
) -> bool {
    let mut pattern_bytes = generate_pattern(task_id);
    let pattern = std::array::from_fn(|_| pattern_bytes.next().unwrap());
    let task = TestTask::<N, A, FEATURES> { pattern, id: task_id, _alignment: [], _drop_token: Arc::clone(drop_token) };
    let max_slice_bytes = if FEATURES & WITH_SLICE != 0 {
        record::compute_max_slice_bytes::<_, TestTask<N, A, FEATURES>>(block_bytes)
    } else {
        0
    };
    let bytes = &generate_slice(task_id, max_slice_bytes >> (task_id % 14));
    let Err(task) = writer.push_fast_path::<_, false>(task, bytes, is_batch) else { return true };
    let Err(task) = writer.push_fast_path::<_, true>(task, bytes, is_batch) else { return true };
    let may_change_writer = false;
    let stamp = writer.make_stamp(may_change_writer);
    let options = AdmissionOptions::new(&|| Ok(true), /* may_overflow */ task_id % 512 < 100);
    Writer::push(std::slice::from_mut(writer), 0, task, bytes, is_batch, stamp, options).is_ok()
}

/// One function for each type of task.
const PUSH_FUNCTIONS: &[fn(&mut Writer<ExecutedIds>, PushOptions<'_>) -> bool] = &[
    try_push::<0, u8, PLAIN>,
    try_push::<4, u8, WITH_HINT>,
    try_push::<20, u128, WITH_HINT>,
    try_push::<8, PageAligned, WITH_HINT>,
    try_push::<0, u8, WITH_SLICE>,
    try_push::<30, u128, { WITH_HINT | WITH_SLICE }>,
    try_push::<600, u8, { WITH_HINT | WITH_SLICE }>,
    try_push::<1, u8, PLAIN>,
    try_push::<12, u16, PLAIN>,
    try_push::<44, u64, PLAIN>,
    try_push::<45, u128, PLAIN>,
    try_push::<100, CacheLineAligned, PLAIN>,
    try_push::<333, u8, PLAIN>,
    try_push::<500, u8, PLAIN>,
    try_push::<501, u8, PLAIN>,
    try_push::<700, u64, PLAIN>,
    try_push::<4000, u8, PLAIN>,
    try_push::<8, PageAligned, PLAIN>,
];

fn generate_lane_spec(rng: &mut fastrand::Rng) -> LaneSpec {
    let (timing, order) = rng
        .choice([
            (Timing::Every, Order::Submission),
            (Timing::Off, Order::PerProducer),
            (Timing::Sampled(2), Order::PerProducer),
        ])
        .unwrap();
    let lane_bytes = rng.usize(MIN_LANE_BYTES..40_000);
    LaneSpec {
        ring: RingSpec {
            lane_bytes,
            max_bytes: rng.usize(1..4) * lane_bytes,
            backing: Backing { node: rng.bool().then_some(0), huge_pages: rng.u8(..8) == 0 },
        },
        all_lanes_bytes: rng.choice([8 << 20, 3 << 20]).unwrap(),
        overflow_bytes: rng.usize(..100_000),
        timing,
        order,
        clock: Clock::get(),
        has_grace_period: true,
        has_batch_end_hook: false,
        signal: Signals::LANES,
    }
}

/// Applies random operations to a lane, and checks it against a queue of the expected task ids.
fn run_random_operations(seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let spec = generate_lane_spec(&mut rng);
    let block_bytes = spec.ring.get_block_bytes();
    let doorbell = Arc::new(Doorbell::default());
    let factory = LaneFactory::new(spec, Arc::clone(&doorbell));
    let mut writer = factory.create_eager_writer();
    let mut reader = factory.take_new_readers().next().unwrap();
    let counters = Counters::default();
    let meter = Meter::new(&counters, None, spec.clock);
    let drop_token = Arc::new(());
    let mut queued_ids = VecDeque::new();
    let mut push_task = PUSH_FUNCTIONS[0];
    for task_id in 0..3000 {
        // In every second phase the reader keeps up with the writer, so that the lane is often idle.
        let operation_range = if task_id / 500 % 2 == 0 { 0..20 } else { 13..22 };
        match rng.u8(operation_range) {
            0..17 => {
                // Half of the pushes keep the previous type, which produces series of one type.
                if rng.bool() {
                    push_task = PUSH_FUNCTIONS[rng.usize(..PUSH_FUNCTIONS.len())];
                }
                let options = PushOptions { task_id, block_bytes, drop_token: &drop_token, is_batch: rng.u8(..8) == 0 };
                if push_task(&mut writer, options) {
                    queued_ids.push_back(task_id);
                } else if queued_ids.is_empty() {
                    // An empty lane must accept the task once the reader has polled it.
                    assert_eq!(reader.peek_head(), Head::Empty, "seed {seed}");
                    let is_accepted = push_task(&mut writer, PushOptions { is_batch: false, ..options });
                    assert!(is_accepted, "seed {seed}");
                    queued_ids.push_back(task_id);
                }
            }
            17 if rng.bool() => writer.release_batch(),
            17 if rng.bool() => Reader::reclaim_idle_memory([&mut reader].into_iter()),
            17 => {
                // The new writer takes over the abandoned lane.
                drop(writer);
                writer = factory.create_lazy_writer(None);
            }
            18 => {
                let is_cancelled = reader.cancel_next_task(|| ());
                let expected_id = queued_ids.pop_front();
                assert_eq!(is_cancelled, expected_id.is_some(), "seed {seed}");
            }
            _ => {
                doorbell.take_signals();
                let mut executed_ids = Vec::new();
                let max_task_count = rng.u64(1..60);
                let was_empty = rng.bool();
                let mut slice = TimeSlice::new(u64::MAX, Ticks::ZERO..Ticks::MAX, &doorbell, &meter);
                let task_count = reader.run_tasks(&mut executed_ids, &mut slice, max_task_count, u64::MAX, was_empty);
                assert!(task_count <= max_task_count, "seed {seed}");
                assert!(task_count > 0 || queued_ids.is_empty(), "seed {seed}");
                let expected_ids = Vec::from_iter(queued_ids.drain(..task_count as usize));
                assert_eq!(executed_ids, expected_ids, "seed {seed}");
            }
        }
        assert_eq!(Arc::strong_count(&drop_token) - 1, queued_ids.len(), "seed {seed}");
        assert_eq!(factory.get_registry().count_unfinished(), queued_ids.len() as u64, "seed {seed}");
    }
    drop(writer);
    drop(reader);
    assert_eq!(Arc::strong_count(&drop_token), 1, "seed {seed}");
}

#[test]
fn records_of_every_size_and_alignment_are_read_once_and_in_order() {
    // A sanitizer or an emulator is slower, so it runs fewer seeds.
    let seed_count = if std::env::var_os("STRIPED_TEST_INSTRUMENTED").is_some() { 12 } else { 60 };
    for seed in 0..seed_count {
        run_random_operations(seed);
    }
    assert!(HINT_COUNT.get() > 1000);
}

#[test]
fn the_fast_path_uses_sequence_numbers_exactly_while_another_lane_is_open() {
    let mut rng = fastrand::Rng::with_seed(0);
    let spec = LaneSpec { timing: Timing::Off, order: Order::Submission, ..generate_lane_spec(&mut rng) };
    let factory = LaneFactory::new(spec, Arc::default());
    let drop_token = Arc::new(());
    let options = PushOptions { task_id: 0, block_bytes: 0, drop_token: &drop_token, is_batch: false };
    let mut writer = factory.create_eager_writer();
    let mut reader = factory.take_new_readers().next().unwrap();
    reader.disable_notifications();
    // The second push follows one that has handled the lane's flags.
    let mut push_twice = || {
        [(); 2].map(|()| {
            assert!(try_push::<0, u8, PLAIN>(&mut writer, options));
            let has_sequence_number = reader.peek_sequence_number().unwrap() != 0;
            assert!(reader.cancel_next_task(|| ()));
            has_sequence_number
        })
    };
    assert_eq!(push_twice(), [false; 2]);

    let other_writer = factory.create_eager_writer();
    assert_eq!(push_twice(), [true; 2]);

    drop(other_writer);
    assert!(factory.try_retire(&mut factory.take_new_readers().next().unwrap()));
    assert_eq!(push_twice(), [false; 2]);

    factory.get_registry().mark_counter_untrusted();
    assert_eq!(push_twice(), [true; 2]);
}
