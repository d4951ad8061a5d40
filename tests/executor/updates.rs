//! Keyed state, look-ahead hints, and byte slices that a task borrows.

use std::cell::RefCell;
use std::collections::HashMap;

use striped_executor::keyed::Entry;
use striped_executor::{Ahead, Builder, ErrorKind, Hop, Keyed, LookAhead, Order, Timing, WhenFull};

use crate::support::*;

/// Returns builders for both record layouts: the default one and the lean one.
fn create_layout_builders<S: 'static>(stripe_count: usize) -> [Builder<S>; 2] {
    [create_builder(stripe_count), create_builder(stripe_count).timing(Timing::Off).order(Order::PerProducer)]
}

/// Mixes `step` into `digest`. The result depends on the order of the calls.
fn update_digest(digest: &mut u64, step: u64) {
    *digest = digest.wrapping_mul(31).wrapping_add(step);
}

#[test]
fn updates_through_every_method_preserve_order_among_other_tasks() {
    let executor = create_builder(2).build_with(|_| Keyed::<u64, [u64; 32]>::new()).unwrap();
    let mut first_producer = executor.producer();
    let mut second_producer = executor.producer();
    let mut model = HashMap::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for step in 0..30_000 {
        // Use enough keys for look-ahead to stay enabled.
        let key = if rng.bool() { rng.u64(..20) } else { rng.u64(..20_000) };
        let method_selector = rng.u32(..1000);
        let update_value = move |value: &mut [u64; 32]| update_digest(&mut value[0], step);
        let update_map = move |map: &mut Keyed<u64, [u64; 32]>| update_value(map.entry(key).or_default());
        match method_selector {
            0..20 => second_producer.execute(key, move |map| _ = map.remove(&key)).unwrap(),
            20 => first_producer.submit(Ahead(key), update_map).unwrap().wait().unwrap(),
            21 => runtime.block_on(first_producer.submit_async(Ahead(key), update_map)).unwrap(),
            22..100 => first_producer.execute_timeout(Ahead(key), TEST_TIMEOUT, update_map).unwrap(),
            100..200 => second_producer.batch(|batch| batch.update(key, update_value)).unwrap(),
            200..300 => executor.update(key, update_value).unwrap(),
            300..400 => {
                second_producer.update_with(key, move |map, key| update_value(map.entry(key).or_default())).unwrap();
            }
            _ => first_producer.update(key, update_value).unwrap(),
        }
        if method_selector < 20 { _ = model.remove(&key) } else { update_value(model.entry(key).or_default()) }
    }
    let states = executor.shutdown_with_states().1;
    assert!(HashMap::from_iter(states.into_iter().flatten().flatten()) == model);
}

#[test]
fn string_key_maps_to_one_entry_for_every_method_and_length() {
    for builder in create_layout_builders(3) {
        let executor = builder.build_with(|_| Keyed::<String, Vec<u8>>::new()).unwrap();
        let short_keys = (0..12_000).map(|number| format!("é{number}"));
        let keys = Vec::from_iter(short_keys.chain([String::new(), "x".repeat(16_000), "x".repeat(100_000)]));
        for key in &keys {
            executor.update(key.clone(), |entries| entries.push(1)).unwrap();
            executor.update_str(key, |entries| entries.push(2)).unwrap();
            executor.update_with(key.clone(), |map, key| map.get_mut(&key).unwrap().push(3)).unwrap();
        }
        let map = HashMap::<_, _>::from_iter(executor.shutdown_with_states().1.into_iter().flatten().flatten());
        assert_eq!(map.len(), keys.len());
        assert!(keys.iter().all(|key| map[key] == [1, 2, 3]));
    }
}

#[test]
fn update_can_insert_modify_and_remove_an_entry() {
    #[derive(Clone, Hash, PartialEq, Eq)]
    struct OrderId(&'static str, u32);
    let executor = create_builder(2).build_with(|_| Keyed::<OrderId, u32>::new()).unwrap();
    let id = OrderId("venue", 2);
    let results = Log::default();
    executor.update_with(id.clone(), |map, id| _ = map.entry(id).or_insert_with_key(|id| id.1)).unwrap();
    for _ in 0..3 {
        let results = results.clone();
        let fill_order = move |map: &mut Keyed<_, u32>, id| match map.entry(id) {
            Entry::Occupied(lots) if *lots.get() == 1 => results.push(Some(lots.remove())),
            Entry::Occupied(mut lots) => results.push(Some(lots.insert(1))),
            Entry::Vacant(_) => results.push(None),
        };
        executor.update_with(id.clone(), fill_order).unwrap();
    }
    assert_eq!(results.wait_for_entries(3), [Some(2), Some(1), None]);
}

#[test]
fn update_at_a_full_lane_follows_the_policy_and_is_returned() {
    let executor = create_builder(1).when_full(WhenFull::Reject).build_with(|_| Keyed::<u8, u64>::new()).unwrap();
    let blocker = block_stripe(&executor, 0);
    let accepted_count = fill_queue(|_| executor.update(1, |count| *count += 1));
    let rejection = executor.update(1, |count| *count += 1).unwrap_err();
    let mut local_count = 0;
    assert_eq!(rejection.kind(), ErrorKind::Full);
    rejection.into_task()(&mut local_count);
    drop(blocker);
    assert_eq!(shutdown_into_state(executor)[&1], accepted_count);
    assert_eq!(local_count, 1);
}

/// Records each hint as (key, hop, number of tasks run so far), and requests two hops unless `is_small` is set.
/// With `should_panic`, a hint for a key of 13 or more panics.
#[derive(Default)]
struct HintRecorder {
    hints: RefCell<Vec<(u64, Hop, u64)>>,
    run_count: u64,
    is_small: bool,
    should_panic: bool,
}

impl LookAhead<u64> for HintRecorder {
    fn look_ahead(&self, key: &u64, hop: Hop) -> bool {
        if self.should_panic && *key >= 13 {
            panic_silently("out of range");
        }
        self.hints.borrow_mut().push((*key, hop, self.run_count));
        !self.is_small && hop != Hop::Third
    }
}

/// Queues 1,000 hinted tasks of two types on a blocked stripe, round-robin over `lane_count` lanes and interleaved with
/// other tasks. Returns the recorded hints.
fn collect_backlog_hints(builder: Builder<HintRecorder>, lane_count: usize, is_small: bool) -> Vec<(u64, Hop, u64)> {
    let executor = builder.build_with(move |_| HintRecorder { is_small, ..HintRecorder::default() }).unwrap();
    let mut producers = Vec::from_iter((0..lane_count).map(|_| executor.producer()));
    let blocker = block_stripe(&executor, 0);
    for key in 0..1000 {
        let producer = &mut producers[key as usize % lane_count];
        match key % 7 {
            0..4 => producer.update_with(key, |state, _| state.run_count += 1).unwrap(),
            _ => producer.execute(Ahead(key), |state| state.run_count += 1).unwrap(),
        }
        if key % 5 == 0 {
            producer.execute_with_bytes(key, &[0; 21], |_, _| ()).unwrap();
        }
    }
    drop(blocker);
    shutdown_into_state(executor).hints.into_inner()
}

#[test]
fn each_task_of_a_backlog_gets_each_hop_once_well_before_the_next_hop_and_its_execution() {
    let [default_builder, untimed_builder] = create_layout_builders(1);
    for (builder, lane_count) in [(default_builder, 1), (untimed_builder, 1), (create_builder(1), 3)] {
        let hints = collect_backlog_hints(builder, lane_count, /* is_small */ false);
        let [first_hints, second_hints, third_hints] = [Hop::First, Hop::Second, Hop::Third].map(|hop| {
            let iter_hints =
                || hints.iter().filter(move |hint| hint.1 == hop).map(|&(key, _, run_count)| (key, run_count));
            let by_key = std::collections::BTreeMap::from_iter(iter_hints());
            assert_eq!(by_key.len(), iter_hints().count());
            assert!(iter_hints().all(|(key, run_count)| run_count <= key));
            by_key
        });
        let early_hint_count = second_hints
            .iter()
            .filter(|&(key, run_count)| first_hints[key] < *run_count && run_count + 4 <= *key)
            .count();
        assert!(early_hint_count > 850, "{early_hint_count} early hints with {lane_count} lanes");
        assert!(third_hints.len() < 100, "{} third hops with {lane_count} lanes", third_hints.len());
    }
}

#[test]
fn look_ahead_counts_as_busy_time() {
    let executor = create_builder(1).build_with(|_| HintRecorder::default()).unwrap();
    let blocker = block_stripe(&executor, 0);
    for key in 0..100 {
        executor.update_with(key, |_, _| ()).unwrap();
    }
    drop(blocker);
    executor.flush().unwrap();
    assert!(executor.profile().tasks.iter().any(|kind| kind.name == "a state's `look_ahead`"));
}

#[test]
fn single_task_gets_no_hint_and_a_small_state_gets_few() {
    for builder in create_layout_builders(1) {
        let executor = builder.build_with(|_| HintRecorder::default()).unwrap();
        for key in 0..20 {
            let handle = executor.handle();
            let park_count = executor.submit(Ahead(key), move |_| handle.stats().total.parks).unwrap().wait().unwrap();
            wait_until("the stripe has parked", || executor.stats().total.parks > park_count);
        }
        assert_eq!(shutdown_into_state(executor).hints.into_inner(), []);
    }
    for builder in create_layout_builders(1) {
        assert!(collect_backlog_hints(builder, 1, /* is_small */ true).len() <= 300);
    }
}

#[test]
fn panic_in_look_ahead_is_reported_and_loses_no_task() {
    for builder in create_layout_builders(1) {
        let panics = Log::default();
        let executor = builder
            .on_panic(panics.create_handler())
            .build_with(|_| HintRecorder { should_panic: true, ..HintRecorder::default() })
            .unwrap();
        let blocker = block_stripe(&executor, 0);
        for key in 0..100 {
            executor.update_with(key, |state, _| state.run_count += 1).unwrap();
        }
        drop(blocker);
        executor.flush().unwrap();
        assert_eq!(executor.stats().stripes[0].other_panics, 1);
        assert_eq!(shutdown_into_state(executor).run_count, 100);
        assert_eq!(panics.to_vec()[0].task, "a state's `look_ahead`");
        assert_eq!(&*panics.to_vec()[0].message, "out of range");
    }
}

#[test]
fn byte_slices_of_every_length_arrive_intact_and_in_order_through_every_method() {
    const MAX_LENGTH: usize = 16_256 - size_of::<usize>();
    let source = Vec::from_iter((0..2 * MAX_LENGTH).map(|index| (index * 7 + index / 256) as u8));
    for builder in create_layout_builders(1) {
        let executor = builder.build_with(|_| Vec::new()).unwrap();
        let mut producer = executor.producer();
        let mut sent = Vec::new();
        // The longest slice is sent first, while the handle's lane is still small.
        let lengths = [MAX_LENGTH].into_iter().chain(0..200).chain((200..MAX_LENGTH).step_by(97));
        for (submit_method, length) in (0..3).flat_map(|method| lengths.clone().map(move |length| (method, length))) {
            let bytes = &source[length..2 * length];
            let task = move |entries: &mut Vec<_>, bytes: &[u8]| entries.push((length, bytes.to_vec()));
            match submit_method {
                0 => executor.execute_with_bytes(0, bytes, task).unwrap(),
                1 => producer.execute_with_bytes(0, bytes, task).unwrap(),
                _ => producer.batch(|batch| batch.execute_with_bytes(0, bytes, task)).unwrap(),
            }
            sent.push((length, bytes.to_vec()));
            // Without timestamps, there is no order between the handle's lane and the producer's lane.
            if length + 97 >= MAX_LENGTH {
                executor.flush().unwrap();
            }
        }
        assert!(shutdown_into_state(executor) == sent);
    }
}

#[test]
fn oversized_byte_slice_is_rejected_with_the_name_of_the_limiting_setting() {
    let datagram = [1; 65_507];
    let add_length = |total: &mut usize, bytes: &[u8]| *total += bytes.len();
    let rejection =
        create_builder(1).build_with(|_| 0).unwrap().execute_with_bytes(0, &datagram, add_length).unwrap_err();
    assert_eq!(rejection.kind(), ErrorKind::Invalid, "{rejection}");
    assert!(rejection.to_string().contains("increase `lane_bytes`"), "{rejection}");
    let executor = create_builder(1).lane_bytes(8 * (datagram.len() + 128)).build_with(|_| 0).unwrap();
    for _ in 0..20 {
        executor.execute_with_bytes(0, &datagram, add_length).unwrap();
    }
    assert_eq!(shutdown_into_state(executor), 20 * datagram.len());
}

#[test]
fn task_bytes_stay_valid_while_it_floods_its_own_lane_with_copies() {
    let executor = create_builder(1).build_with(|_| 0).unwrap();
    let handle = executor.handle();
    let count_valid_bytes = |total: &mut usize, bytes: &[u8]| *total += bytes.iter().filter(|&&byte| byte == 9).count();
    let forward = move |total: &mut usize, bytes: &[u8]| {
        for _ in 0..300 {
            handle.execute_with_bytes(0, bytes, count_valid_bytes).unwrap();
        }
        count_valid_bytes(total, bytes);
    };
    executor.execute_with_bytes(0, &[9; 3000], forward).unwrap();
    assert_eq!(shutdown_into_state(executor), 301 * 3000);
}

#[test]
fn long_slices_from_many_threads_are_all_accepted_with_a_small_all_lanes_bytes() {
    let executor = create_builder(1).all_lanes_bytes(256 << 10).build_with(|_| 0).unwrap();
    let mut idle_producer = executor.producer();
    idle_producer.execute(0, |_| ()).unwrap();
    let blocker = block_stripe(&executor, 0);
    let start_barrier = std::sync::Barrier::new(81);
    std::thread::scope(|scope| {
        for _ in 0..80 {
            scope.spawn(|| {
                start_barrier.wait();
                executor.execute_with_bytes(0, &[1; 9000], |total, bytes| *total += bytes.len()).unwrap();
            });
        }
        start_barrier.wait();
        // Sleep until most of the threads are waiting for capacity.
        std::thread::sleep(ms(50));
        drop(blocker);
        drop(idle_producer);
    });
    assert_eq!(executor.submit(0, |total| *total).unwrap().wait().unwrap(), 80 * 9000);
}
