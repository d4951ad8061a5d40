use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use striped_executor::{At, Builder, Context, Executor, Order, Origin, Producer, Simulation, Timing};

use crate::support::*;

const INTERVAL: Duration = Duration::from_micros(50);

/// Calls `keep_warm` until it has called `send_no_op` once.
#[track_caller]
fn warm_up_once<S: 'static>(producer: &mut Producer<S>, mut send_no_op: impl FnMut(&mut Producer<S>)) {
    wait_until("`keep_warm` calls its closure", || producer.keep_warm(&mut send_no_op).is_some());
}

/// Returns an executor whose only stripe has run one task and parked.
fn build_parked(builder: Builder) -> Executor {
    let executor = builder.build().unwrap();
    let handle = executor.handle();
    let park_count = executor.submit(0, move |()| handle.stats().total.parks).unwrap().wait().unwrap();
    wait_until("the stripe has parked", || executor.stats().total.parks > park_count);
    // A park's timeout equals the idle time so far.
    std::thread::sleep(ms(300));
    executor
}

#[test]
fn the_closure_is_called_once_in_each_interval_and_only_without_a_backlog() {
    let simulation = Simulation::new();
    let executor = create_builder(2).simulated(&simulation).build().unwrap();
    let mut producer = executor.producer();
    assert_eq!(producer.keep_warm(|_| 7), Some(7));
    simulation.advance(INTERVAL - Duration::from_nanos(1));
    assert_eq!(producer.keep_warm(|_| 7), None);
    simulation.advance(Duration::from_nanos(1));
    assert_eq!(producer.keep_warm(|producer| producer.keep_warm(|_| ())), Some(None));

    simulation.advance(INTERVAL);
    producer.execute(At(1), |()| ()).unwrap();
    assert_eq!(producer.keep_warm(|_| ()), None);
    // Only the caller's own backlog counts.
    assert_eq!(executor.keep_warm(|_| ()), Some(()));

    simulation.advance(INTERVAL);
    assert_eq!(producer.keep_warm(|_| ()), Some(()));
    simulation.advance(INTERVAL);
    executor.close();
    assert_eq!(producer.keep_warm(|_| ()), None);
}

#[test]
fn warm_up_tasks_run_in_order_and_have_only_their_own_counter() {
    const ROUND_COUNT: u64 = 40;

    let settings = [
        (Timing::Every, Order::Submission, ROUND_COUNT),
        (Timing::Sampled(4), Order::Submission, ROUND_COUNT / 4),
        (Timing::Off, Order::PerProducer, 0),
    ];
    let combinations = IdleMode::ALL.into_iter().flat_map(|mode| settings.map(|setting| (mode, setting)));
    for (idle_mode, (timing, order, timed_count)) in combinations {
        let builder = idle_mode.create_builder(1).timing(timing).order(order).on_batch_end(|_| ());
        let executor = builder.build_with(|_| Vec::new()).unwrap();
        let mut producer = executor.producer();
        // Real tasks and warm-up tasks have the same type, so they would otherwise form one series.
        let send = |producer: &mut Producer<Vec<u64>>, key: &str, number| {
            let task = move |numbers: &mut Vec<u64>| {
                Origin::now().record();
                numbers.push(number);
            };
            producer.execute(key, task).unwrap();
        };
        for round in 0..ROUND_COUNT {
            warm_up_once(&mut producer, |producer| {
                for offset in 0..3 {
                    send(producer, "no-op", 4 * round + offset);
                }
            });
            send(&mut producer, "real", 4 * round + 3);
        }
        executor.flush().unwrap();

        let total = executor.stats().total;
        assert_eq!((total.completed, total.warm_ups), (ROUND_COUNT, 3 * ROUND_COUNT), "{timing:?}");
        let latency = executor.latency();
        assert_eq!([latency.wait.len(), latency.run.len()], [timed_count; 2], "{timing:?}");
        assert_eq!(latency.end_to_end.len(), if timing == Timing::Off { 0 } else { ROUND_COUNT });
        let profile = executor.profile();
        // The no-ops outnumber the real tasks, so they would be sampled several times.
        assert!(profile.hot_keys.iter().all(|hot_key| hot_key.key == "real"), "{profile}");
        assert!(profile.tasks.iter().all(|kind| kind.run.len() <= ROUND_COUNT), "{profile}");
        let (report, states) = executor.shutdown_with_states();
        assert_eq!(verify_report(report).accepted, ROUND_COUNT);
        assert_eq!(states, [Some(Vec::from_iter(0..4 * ROUND_COUNT))]);
    }
}

#[test]
fn every_submit_of_a_warm_up_task_is_a_warm_up_task() {
    let downstream = create_builder(1).build().unwrap();
    let handle = downstream.handle();
    let upstream = create_builder(1).build_with(move |_| (handle.producer(), handle.clone())).unwrap();
    let mut producer = upstream.producer();
    let send = |producer: &mut Producer<_>| {
        let forward = |(producer, handle): &mut (Producer, striped_executor::Handle)| {
            let pool_handle = handle.clone();
            producer.execute(0, |()| ()).unwrap();
            producer.batch(|batch| batch.execute(0, |()| ())).unwrap();
            handle.urgent().execute(0, |()| ()).unwrap();
            handle.broadcast(|()| ()).wait().unwrap();
            handle.execute_any(move || pool_handle.execute(0, |()| ()).unwrap()).unwrap();
        };
        producer.execute(0, forward).unwrap();
    };
    let count_tasks = || {
        for _ in 0..2 {
            upstream.flush().unwrap();
            downstream.flush().unwrap();
        }
        let total = downstream.stats().total;
        (total.warm_ups, total.completed, downstream.latency().run.len())
    };
    warm_up_once(&mut producer, send);
    assert_eq!(count_tasks(), (6, 0, 0));
    send(&mut producer);
    assert_eq!(count_tasks(), (6, 6, 6));
}

#[test]
fn a_warm_up_task_waits_at_a_parked_stripe_and_is_neither_starved_nor_found_parked() {
    const SAMPLE_COUNT: usize = 10;

    for is_unordered in [false, true] {
        let builder = IdleMode::Park.create_builder(1).starvation_threshold(ms(8)).on_starvation(|_| ());
        let executor = build_parked(builder.helpers(0..=1));
        let found_parked = executor.stats().total.found_parked;
        let log = Log::default();
        let mut producer = executor.producer();
        let mut call_count = 0;
        let mut waiting_count = 0;
        for _ in 0..SAMPLE_COUNT {
            let result = producer.keep_warm(|producer| {
                if is_unordered {
                    producer.execute_any(log.create_unordered_task("warm-up")).unwrap();
                } else {
                    producer.execute(0, log.create_task("warm-up")).unwrap();
                }
            });
            call_count += usize::from(result.is_some());
            std::thread::sleep(ms(20));
            let is_quiet = executor.detect_starvation().is_empty() && executor.stats().helpers == 0;
            waiting_count += usize::from(is_quiet && log.len() < call_count);
        }
        // A sample fails if the park's timeout expires during it.
        assert!(waiting_count >= 3, "{waiting_count} of {SAMPLE_COUNT}, is_unordered: {is_unordered}");

        executor.submit(0, log.create_task("real")).unwrap().wait().unwrap();
        executor.flush().unwrap();
        assert_eq!(log.len(), call_count + 1);
        assert!(is_unordered || log.to_vec()[call_count] == "real");
        let total = executor.stats().total;
        assert!(total.found_parked <= found_parked + 1, "{total:?}");
        assert_eq!(total.backstop_wakes, 0);
    }
}

#[test]
fn warm_up_tasks_do_not_accumulate_at_a_stalled_later_stage() {
    for is_unordered in [false, true] {
        let last_stage = create_builder(1).on_starvation(|_| ()).build().unwrap();
        let blocker = block_stripe(&last_stage, 0);
        let simulation = Simulation::new();
        let stages = [(); 2].map(|()| create_builder(1).simulated(&simulation).build().unwrap());
        let mut producer = stages[0].producer();
        let mut call_count = 0;
        // Without a pause, each of these 10,000 intervals would add a task.
        for _ in 0..10_000 {
            let second_handle = stages[1].handle();
            let last_handle = last_stage.handle();
            let send_to_last = move || last_handle.execute(0, |()| ()).unwrap();
            let send_to_second = move |(): &mut ()| {
                if is_unordered {
                    second_handle.execute_any(send_to_last).unwrap();
                } else {
                    second_handle.execute(0, move |()| send_to_last()).unwrap();
                }
            };
            let result = producer.keep_warm(|producer| producer.execute(0, send_to_second).unwrap());
            call_count += u64::from(result.is_some());
            simulation.advance(INTERVAL);
        }
        assert!((32..2500).contains(&call_count), "{call_count} calls, is_unordered: {is_unordered}");
        drop(blocker);
        last_stage.flush().unwrap();
        assert_eq!(last_stage.stats().total.warm_ups, call_count);
    }
}

#[test]
fn a_closure_that_overfills_its_queues_neither_blocks_nor_loses_a_task() {
    let executor = create_builder(1).lane_bytes(MIN_LANE_BYTES).unordered_capacity(4).build().unwrap();
    let mut producer = executor.producer();
    let blocker = block_stripe(&executor, 0);
    warm_up_once(&mut producer, |producer| {
        for _ in 0..500 {
            producer.execute(0, |()| ()).unwrap();
            producer.execute_any(|| ()).unwrap();
        }
    });
    drop(blocker);
    executor.flush().unwrap();
    assert_eq!(executor.stats().total.warm_ups, 1000);
}

#[test]
fn a_submit_that_meets_a_quiesce_is_discarded_instead_of_waiting() {
    let executor = create_builder(1).build().unwrap();
    let [is_quiesced, is_submitted] = [(); 2].map(|()| Gate::default());
    std::thread::scope(|scope| {
        warm_up_once(&mut executor.producer(), |producer| {
            let wait_for_submit = || {
                is_quiesced.open();
                is_submitted.wait();
            };
            let group = striped_executor::Group::new().with(&executor);
            scope.spawn(move || group.quiesce(TEST_TIMEOUT, wait_for_submit).unwrap());
            is_quiesced.wait();
            producer.execute(0, |()| unreachable!()).unwrap();
            is_submitted.open();
        });
    });
    let report = shutdown_and_verify(executor);
    assert_eq!((report.accepted, report.cancelled), (1, 1));
}

#[test]
fn a_panic_ends_the_warm_up_on_its_thread() {
    let executor = create_builder(1).build().unwrap();
    let mut producer = executor.producer();
    let panic_in_closure = std::panic::AssertUnwindSafe(|| producer.keep_warm(|_| panic_silently("in the closure")));
    assert!(std::panic::catch_unwind(panic_in_closure).is_err());
    warm_up_once(&mut producer, |producer| producer.execute(0, |()| panic_silently("in the task")).unwrap());
    let handle = executor.handle();
    producer.submit(0, move |()| handle.execute(0, |()| ()).unwrap()).unwrap().wait().unwrap();
    executor.flush().unwrap();
    let total = executor.stats().total;
    assert_eq!((total.completed, total.panicked, total.warm_ups), (2, 1, 0));
}

#[test]
fn timers_and_published_values_are_never_warm_up_tasks() {
    let simulation = Simulation::new();
    let executor = create_builder(1).simulated(&simulation).build().unwrap();
    let mut quotes = executor.latest(|(), _: &u8, _: u64| ());
    executor.keep_warm(|handle| {
        handle.execute_after(0, ms(1), |()| ()).unwrap();
        quotes.publish(0, 1).unwrap();
    });
    simulation.advance(ms(1));
    // The warm-up task is the one that sets the timer.
    let total = executor.stats().total;
    assert_eq!((total.completed, total.timers_fired, total.warm_ups), (2, 1, 1));
}

#[test]
fn a_source_can_keep_its_path_warm() {
    let downstream = IdleMode::Spin.create_builder(1).build().unwrap();
    let handle = downstream.handle();
    let call_count = Arc::new(AtomicU64::new(0));
    let source_call_count = Arc::clone(&call_count);
    let add_source = move |context: Context<()>| {
        let handle = handle.clone();
        let call_count = Arc::clone(&source_call_count);
        let source_context = context.clone();
        context.poll(move |()| {
            source_context.keep_warm(|_| {
                handle.execute(0, |()| ()).unwrap();
                // A poll of this length would be in the profile, although it has found no work.
                spin_micros(2000);
                call_count.fetch_add(1, SeqCst);
            });
            false
        });
    };
    let feed = create_builder(1).build_with_context(add_source).unwrap();
    wait_until("the source has warmed up 50 times", || call_count.load(SeqCst) >= 50);
    // A preemption can also put an idle poll into the profile.
    let profiled_count: u64 = feed.profile().tasks.iter().map(|kind| kind.run.len()).sum();
    assert!(profiled_count < 25, "{}", feed.profile());
    assert_eq!(shutdown_and_verify(feed).accepted, 0);
    downstream.flush().unwrap();
    let total = downstream.stats().total;
    assert_eq!((total.warm_ups, total.completed), (call_count.load(SeqCst), 0));
}
