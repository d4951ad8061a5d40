//! The executor's memory use, measured by a counting allocator. The counters are global, so tests run one at a time.

mod counting_allocator;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use counting_allocator::{ALLOCATION_COUNT, get_live_bytes};
use striped_executor::{Context, Executor, Idle, Keyed, Order, Reply, Simulation, Timing};

/// A tolerance for the memory that the test harness allocates for tests that are waiting to run.
const SLACK_BYTES: isize = 32 * 1024;

fn lock_tests() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns `native_count`, or a 25th of it under a sanitizer or an emulator.
fn scale_iterations(native_count: usize) -> usize {
    if std::env::var_os("STRIPED_TEST_INSTRUMENTED").is_some() { native_count / 25 } else { native_count }
}

/// Polls `reply` until it is ready. Unlike `Reply::wait`, it never registers a waker.
fn poll_reply(mut reply: Reply<u64>) -> u64 {
    loop {
        std::thread::yield_now();
        if let Some(result) = reply.try_take() {
            return result.unwrap();
        }
    }
}

fn build_small_executor() -> Executor {
    Executor::builder().stripes(1).timing(Timing::Off).lane_bytes(4096).idle(Idle::Park).build().unwrap()
}

#[test]
fn warm_submit_allocates_on_neither_thread() {
    #[repr(align(256))]
    struct Aligned([u8; 512]);
    static PENDING_COUNT: AtomicU64 = AtomicU64::new(0);
    let _guard = lock_tests();
    for (timing, order) in [(Timing::Every, Order::Submission), (Timing::Off, Order::PerProducer)] {
        let executor = Executor::builder().stripes(1).timing(timing).order(order).build().unwrap();
        let mut producer = executor.producer();
        let mut submit_tasks = |task_count: u64| {
            for key in 0..task_count {
                let largest_capture = Aligned([key as u8; 512]);
                producer.execute(key, move |()| assert!({ largest_capture }.0.is_sorted())).unwrap();
                producer.batch(|batch| batch.execute(key, |()| ())).unwrap();
                PENDING_COUNT.fetch_add(2, SeqCst);
                producer.execute(key, |()| _ = PENDING_COUNT.fetch_sub(1, SeqCst)).unwrap();
                executor.execute("key", move |()| _ = std::hint::black_box(key)).unwrap();
                executor.execute_any(|| _ = PENDING_COUNT.fetch_sub(1, SeqCst)).unwrap();
                // Limit the backlog, because a caller that blocks on a full queue allocates.
                while PENDING_COUNT.load(SeqCst) > 50 {
                    std::thread::yield_now();
                }
            }
        };
        let get_stripe_allocations = || poll_reply(executor.submit(0, |()| ALLOCATION_COUNT.get()).unwrap());
        let task_count = scale_iterations(20_000) as u64;
        // A handle's lane starts small, and grows to its maximum size when it fills.
        let (release_sender, release_receiver) = std::sync::mpsc::channel::<()>();
        executor.execute(0, move |()| _ = release_receiver.recv()).unwrap();
        while executor.try_execute(0, |()| ()).is_ok() {}
        drop(release_sender);
        executor.flush().unwrap();
        submit_tasks(10);
        executor.flush().unwrap();
        let stripe_before = get_stripe_allocations();
        let caller_before = ALLOCATION_COUNT.get();
        submit_tasks(task_count);
        assert_eq!(ALLOCATION_COUNT.get(), caller_before);
        assert_eq!(get_stripe_allocations(), stripe_before);
        assert_eq!(executor.shutdown().panicked, 0);
    }
}

#[test]
fn warm_updates_publishes_and_byte_tasks_do_not_allocate_and_removed_keys_are_freed() {
    let _guard = lock_tests();
    let executor = Executor::builder().stripes(1).build_with(|_| Keyed::<String, u64>::new()).unwrap();
    let mut quote_publisher = executor.latest(|map, pair: &String, price| *map.get_mut(pair).unwrap() = price);
    let mut run_iteration = || {
        let caller_before = ALLOCATION_COUNT.get();
        for price in 0..20 {
            executor.execute_with_bytes(0, &[1; 16_000][..if price == 0 { 16_000 } else { 1400 }], |_, _| ()).unwrap();
            executor.update_str("XBT", |price| *price += 1).unwrap();
            quote_publisher.publish_ref("XBT", price).unwrap();
        }
        let caller_allocations = ALLOCATION_COUNT.get() - caller_before;
        (caller_allocations, poll_reply(executor.submit(0, |_| ALLOCATION_COUNT.get()).unwrap()))
    };
    run_iteration();
    let (_, stripe_allocations) = run_iteration();
    for _ in 0..100 {
        assert_eq!(run_iteration(), (0, stripe_allocations));
    }

    let mut order_publisher = executor.latest(|_, _: &usize, _: [u8; 1000]| ());
    let bytes_before = get_live_bytes();
    for order in 0..scale_iterations(20_000) {
        order_publisher.publish(order, [0; 1000]).unwrap();
        order_publisher.remove(&order);
    }
    executor.flush().unwrap();
    // If the stripe had a backlog, the lane still holds its last overflow block, which takes a few bytes per task.
    assert!(
        get_live_bytes() - bytes_before < 100 * scale_iterations(20_000) as isize,
        "{} bytes",
        get_live_bytes() - bytes_before
    );
}

#[test]
fn ordered_results_allocate_on_neither_thread_and_checkpoints_do_not_leak() {
    let _guard = lock_tests();
    let run_executor = || {
        let executor = Executor::builder().stripes(1).build().unwrap();
        let (mut sender, mut receiver) = executor.create_ordered_channel();
        let mut get_allocation_counts = || {
            sender.submit_multi([0, 1], |_| ALLOCATION_COUNT.get()).unwrap();
            let poll = || {
                receiver.try_recv().or_else(|| {
                    std::thread::yield_now();
                    None
                })
            };
            (std::iter::repeat_with(poll).flatten().next().unwrap().unwrap(), ALLOCATION_COUNT.get())
        };
        get_allocation_counts();
        let initial_counts = get_allocation_counts();
        for _ in 0..100 {
            assert_eq!(get_allocation_counts(), initial_counts);
        }
        for offset in 0..scale_iterations(1000) {
            drop(executor.start_checkpoint(offset as u64).unwrap());
            executor.execute(0, |()| ()).unwrap();
        }
    };
    let run_on_new_thread = || std::thread::spawn(run_executor).join().unwrap();
    run_on_new_thread();
    let initial_bytes = get_live_bytes();
    run_on_new_thread();
    assert!(get_live_bytes() - initial_bytes < 1024, "{} bytes have leaked", get_live_bytes() - initial_bytes);
}

#[test]
fn warm_timers_do_not_allocate_and_simulations_do_not_leak() {
    struct TestState {
        context: Context<TestState>,
        sum: u64,
    }
    let _guard = lock_tests();
    let bytes_before = get_live_bytes();
    for _ in 0..scale_iterations(100) {
        let simulation = Simulation::new();
        let executor = Executor::builder()
            .stripes(1)
            .simulated(&simulation)
            .build_with_context(|context| TestState { context, sum: 0 })
            .unwrap();
        let set_timers = |state: &mut TestState| {
            let allocations_before = ALLOCATION_COUNT.get();
            let captures = [1_u64; 7];
            for delay in (0..200).map(|millis| Duration::from_millis(millis * millis)) {
                let timer = state.context.after(delay, move |state| state.sum += captures.iter().sum::<u64>());
                if delay.as_millis() % 2 != 0 {
                    assert!(state.context.cancel(timer));
                }
            }
            ALLOCATION_COUNT.get() - allocations_before
        };
        let allocation_counts = [(); 2].map(|()| {
            let allocation_count = executor.submit(0, set_timers).unwrap().wait().unwrap();
            simulation.advance(Duration::from_secs(99));
            allocation_count
        });
        assert!(allocation_counts[0] > 0, "{allocation_counts:?}");
        assert_eq!(allocation_counts[1], 0, "{allocation_counts:?}");
        let reply = executor.submit(0, move |state| {
            let context_clone = state.context.clone();
            state.context.after(Duration::MAX, move |_| drop(context_clone));
            state.sum
        });
        assert_eq!(reply.unwrap().wait(), Ok(2 * 100 * 7));
    }
    assert!(get_live_bytes() - bytes_before < SLACK_BYTES, "{} bytes", get_live_bytes() - bytes_before);
}

#[test]
fn a_lane_takes_at_most_256_kib_and_a_stripe_with_all_its_histograms_at_most_1_mib() {
    let _guard = lock_tests();
    let bytes_before = get_live_bytes();
    let executor = Executor::builder().stripes(1).build().unwrap();
    let bytes_after_build = get_live_bytes();
    let mut producer = executor.producer();
    let lane_bytes = get_live_bytes() - bytes_after_build;
    assert!(producer.submit(0, |()| striped_executor::Origin::now().record()).unwrap().wait().unwrap());
    let stripe_bytes = get_live_bytes() - bytes_before - lane_bytes;
    assert!((100 << 10..=256 << 10).contains(&lane_bytes), "the lane takes {lane_bytes} bytes");
    assert!((700 << 10..=(1 << 20) + SLACK_BYTES).contains(&stripe_bytes), "the stripe takes {stripe_bytes} bytes");
}

#[test]
fn ten_thousand_short_lived_executors_leak_no_thread_and_no_memory() {
    let list_threads = || std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let count_stripe_threads = || {
        list_threads()
            .filter(|thread| {
                std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name.starts_with("stripe-"))
            })
            .count()
    };
    let _guard = lock_tests();
    let bytes_before = get_live_bytes();
    for _ in 0..scale_iterations(10_000) {
        let executor = build_small_executor();
        executor.execute(0, |()| ()).unwrap();
        assert_eq!(executor.shutdown().completed, 1);
    }
    assert!(get_live_bytes() - bytes_before < SLACK_BYTES, "{} bytes", get_live_bytes() - bytes_before);
    // The last two threads may remain listed in `/proc` for a short time after their join.
    assert!(count_stripe_threads() <= 2, "{} stripe threads remain", count_stripe_threads());
}

#[test]
fn the_lanes_of_ten_thousand_short_lived_threads_are_reclaimed() {
    let _guard = lock_tests();
    let executor = build_small_executor();
    let bytes_before = get_live_bytes();
    for handle in (0..scale_iterations(10_000)).map(|_| executor.handle()) {
        std::thread::spawn(move || handle.submit(0, |()| ()).unwrap().wait().unwrap()).join().unwrap();
    }
    executor.submit(0, |()| ()).unwrap().wait().unwrap();
    assert!(get_live_bytes() - bytes_before < 2 * SLACK_BYTES, "{} bytes", get_live_bytes() - bytes_before);
}

#[test]
fn thread_retains_no_lanes_of_a_thousand_terminated_executors() {
    let _guard = lock_tests();
    let bytes_before = get_live_bytes();
    for _ in 0..scale_iterations(1000) {
        let executor = build_small_executor();
        executor.execute(0, |()| ()).unwrap();
        assert_eq!(std::thread::spawn(|| executor.shutdown()).join().unwrap().completed, 1);
    }
    assert!(get_live_bytes() - bytes_before < SLACK_BYTES, "{} bytes", get_live_bytes() - bytes_before);
}

#[test]
fn shutdown_frees_the_lanes_of_a_thread_that_is_still_running() {
    let _guard = lock_tests();
    let executor = Executor::builder().stripes(1).timing(Timing::Off).build().unwrap();
    let bytes_before = get_live_bytes();
    let mut producers = Vec::from_iter((0..20).map(|_| executor.producer()));
    for producer in producers.iter_mut() {
        producer.execute(0, |()| ()).unwrap();
    }
    assert!(get_live_bytes() - bytes_before > 2 << 20);
    executor.shutdown();
    assert!(get_live_bytes() - bytes_before < 4 * SLACK_BYTES, "{} bytes", get_live_bytes() - bytes_before);
}

#[test]
fn two_thousand_threads_with_one_key_each_take_under_64_mib_of_lanes() {
    let _guard = lock_tests();
    let executor = Executor::builder().stripes(8).build().unwrap();
    let thread_count = scale_iterations(2000);
    let barrier = std::sync::Barrier::new(thread_count + 1);
    let added_bytes = std::thread::scope(|scope| {
        for key in 0..thread_count {
            let executor = &executor;
            let barrier = &barrier;
            scope.spawn(move || {
                // Each measurement is taken between two waits, while no thread allocates.
                barrier.wait();
                barrier.wait();
                for _ in 0..10 {
                    executor.execute(key, |()| ()).unwrap();
                }
                barrier.wait();
                barrier.wait();
            });
        }
        barrier.wait();
        let bytes_before = get_live_bytes();
        barrier.wait();
        barrier.wait();
        let bytes_after = get_live_bytes();
        barrier.wait();
        bytes_after - bytes_before
    });
    println!("{} KiB", added_bytes >> 10);
    assert!(added_bytes < (thread_count << 15) as isize, "{added_bytes}");
}

#[test]
fn the_memory_of_timers_and_delayed_tasks_is_released_once_they_have_fired() {
    struct Timers(Context<Timers>);
    let _guard = lock_tests();
    let simulation = Simulation::new();
    let timer_count = 100_000;
    let executor = Executor::builder().stripes(1).simulated(&simulation).build_with_context(Timers).unwrap();
    let bytes_before = get_live_bytes();
    let set_timers = move |timers: &mut Timers| {
        for _ in 0..timer_count {
            _ = timers.0.after(Duration::from_secs(1), |_| ());
        }
        // This timer outlives the others, and occupies the last slot of their storage.
        timers.0.after(Duration::from_secs(3600), |_| ())
    };
    let last_timer = executor.submit(0, set_timers).unwrap().wait().unwrap();
    for _ in 0..timer_count {
        executor.execute_after(0, Duration::from_secs(1), |_| ()).unwrap();
    }
    simulation.run_until_idle();
    assert!(get_live_bytes() - bytes_before > 20 << 20);
    simulation.advance(Duration::from_secs(1));
    assert!(get_live_bytes() - bytes_before < 3 << 20, "{} bytes are left", get_live_bytes() - bytes_before);
    assert_eq!(executor.submit(0, move |timers| timers.0.cancel(last_timer)).unwrap().wait(), Ok(true));
    assert_eq!(executor.stats().total.timers_fired, 2 * timer_count);
}

#[test]
fn keyed_map_does_not_allocate_within_its_capacity_for_any_removal_method() {
    const CAPACITY: u64 = 10_000;
    let _guard = lock_tests();
    let removals: [fn(&mut Keyed<u64, u64>); 3] =
        [Keyed::clear, |map| map.retain(|_, _| false), |map| map.retain(|key, _| key % 3 == 0)];
    for remove_keys in removals {
        let mut map = Keyed::with_capacity(CAPACITY as usize);
        let allocations_before = ALLOCATION_COUNT.get();
        let mut next_key = 0;
        for _ in 0..12 {
            while map.len() < CAPACITY as usize {
                map.insert(next_key, 0);
                next_key += 1;
            }
            remove_keys(&mut map);
        }
        assert_eq!(ALLOCATION_COUNT.get(), allocations_before);
    }
}

#[test]
fn a_paused_stripe_does_not_allocate_while_it_waits() {
    let _guard = lock_tests();
    let upstream = Executor::builder().stripes(1).idle(Idle::Spin).on_starvation(|_| ()).build().unwrap();
    let downstream = build_small_executor();
    let (release_sender, release_receiver) = std::sync::mpsc::channel::<()>();
    downstream.execute(0, move |()| _ = release_receiver.recv()).unwrap();
    let next_stage = downstream.handle();
    let overflow_lane = move |(): &mut ()| {
        for _ in 0..1000 {
            next_stage.execute(0, |()| ()).unwrap();
        }
    };
    upstream.submit(0, overflow_lane).unwrap().wait().unwrap();
    let mut normal_reply = upstream.submit(0, |()| ()).unwrap();

    // Urgent tasks run during a pause.
    let get_stripe_allocations = || poll_reply(upstream.urgent().submit(0, |()| ALLOCATION_COUNT.get()).unwrap());
    get_stripe_allocations();
    std::thread::sleep(Duration::from_millis(20));
    let count_before = get_stripe_allocations();
    std::thread::sleep(Duration::from_millis(50));
    let allocation_count = get_stripe_allocations() - count_before;
    let is_still_paused = normal_reply.try_take().is_none();
    drop(release_sender);
    assert!(is_still_paused);
    // The first two cycle checks, and the registration for a park, may come late on a busy host.
    assert!(allocation_count < 40, "{allocation_count}");
}
