//! Executors that are simulated on one thread, with a virtual clock.

use std::collections::BTreeSet;
use std::time::Duration;

use striped_executor::{At, Builder, ErrorKind, Executor, Group, Keyed, Order, Origin, Simulation, Timing};

use crate::support::*;
use crate::timers::{TestState, build_test_executor, run_on_stripe};

pub const HOUR: Duration = Duration::from_secs(3600);

pub fn create_simulated_builder<S: 'static>(simulation: &Simulation, stripe_count: usize) -> Builder<S> {
    create_builder(stripe_count).simulated(simulation)
}

/// Returns an unseeded simulation and five seeded ones, created lazily.
fn create_simulations() -> impl Iterator<Item = Simulation> {
    std::iter::once_with(Simulation::new).chain((0..5).map(Simulation::seeded))
}

#[test]
fn unseeded_simulation_runs_tasks_in_submission_order_across_stripes_lanes_and_executors() {
    let simulation = Simulation::new();
    let log = Log::default();
    let submit_log = Log::default();
    let lean_builder = create_simulated_builder(&simulation, 2).timing(Timing::Off).order(Order::PerProducer);
    let executors = [create_simulated_builder(&simulation, 3).build().unwrap(), lean_builder.build().unwrap()];
    let mut producers = [0, 1, 0, 1].map(|index| executors[index].producer());
    let mut rng = fastrand::Rng::with_seed(1);
    for number in 0..2000 {
        let next_handle = executors[rng.usize(..2)].handle();
        let key = rng.u8(..);
        let log = log.clone();
        let task_submit_log = submit_log.clone();
        submit_log.push(number);
        let task = move |(): &mut ()| {
            log.push(number);
            task_submit_log.push(number + 10_000);
            next_handle.execute(key, log.create_task(number + 10_000)).unwrap();
        };
        producers[rng.usize(..4)].execute(rng.u8(..), task).unwrap();
    }
    assert_eq!(log.len(), 0);
    simulation.run_until_idle();
    assert_eq!(log.len(), 4000);
    assert_eq!(simulation.elapsed(), Duration::ZERO);
    assert_eq!(log.to_vec(), submit_log.to_vec());
}

#[test]
fn nested_timers_fire_in_order_after_queued_tasks_and_at_their_deadlines() {
    let simulation = Simulation::new();
    let log = Log::default();
    let [first, second] = [(); 2].map(|()| build_test_executor(create_simulated_builder(&simulation, 1)));
    let start = simulation.now();
    let create_log_task = |name| {
        let log = log.clone();
        move |state: &mut TestState| log.push((name, state.context.now() - start))
    };
    let outer = create_log_task("outer");
    let inner = create_log_task("inner");
    let forwarded = create_log_task("forwarded");
    let second_handle = second.handle();
    let first_timer = move |state: &mut TestState| {
        outer(state);
        state.context.after(ms(5), inner);
        second_handle.execute(0, forwarded).unwrap();
    };
    first.execute_after(0, ms(10), first_timer).unwrap();
    second.execute_after(0, ms(12), create_log_task("between")).unwrap();
    second.execute_after(0, 1000 * HOUR, create_log_task("last")).unwrap();
    first.execute(0, create_log_task("queued")).unwrap();
    simulation.advance(1000 * HOUR - Duration::from_nanos(1));
    assert_eq!(
        log.to_vec(),
        [("queued", ms(0)), ("outer", ms(10)), ("forwarded", ms(10)), ("between", ms(12)), ("inner", ms(15))]
    );
    simulation.advance(HOUR);
    assert_eq!(log.to_vec()[5], ("last", 1000 * HOUR));
    assert_eq!(second.latency().lateness.max(), 0);
}

#[test]
fn unseeded_simulation_orders_timer_ties_consistently_and_tolerates_a_submit_from_another_thread() {
    let simulation = Simulation::new();
    let ticks = Log::default();
    let task_log = Log::default();
    let executor = build_test_executor(create_simulated_builder(&simulation, 2));
    let log = ticks.clone();
    let start_timer = move |state: &mut TestState| {
        let log = log.clone();
        state.context.every(ms(1), move |state| log.push(state.context.index()));
    };
    executor.broadcast(start_timer).wait().unwrap();
    simulation.advance(ms(500));
    assert_eq!(ticks.to_vec(), [0, 1].repeat(500));

    std::thread::scope(|scope| {
        scope.spawn(|| executor.execute(At(1), |_| ()).unwrap());
    });
    simulation.run_until_idle();
    for stripe in [1, 0] {
        let log = task_log.clone();
        executor.execute(At(stripe), move |_| log.push(stripe)).unwrap();
    }
    simulation.run_until_idle();
    assert_eq!(task_log.to_vec(), [1, 0]);
}

#[test]
fn timers_match_a_sorted_list_model() {
    for seed in 0..10 {
        let simulation = Simulation::seeded(seed);
        let log = Log::default();
        let mut rng = fastrand::Rng::with_seed(seed);
        let executor = build_test_executor(create_simulated_builder(&simulation, 1));
        let mut pending = Vec::new();
        let mut timer_ids = Vec::new();
        let mut expected = Vec::new();
        for _ in 0..600 {
            let delay = Duration::from_nanos(1 << rng.u32(..40));
            match rng.u8(..10) {
                0..6 => {
                    let number = timer_ids.len();
                    let log = log.clone();
                    timer_ids.push(run_on_stripe(&executor, move |state| {
                        state.context.after(delay, move |state| log.push((state.context.now(), number)))
                    }));
                    pending.push((simulation.now() + delay, number));
                }
                6..9 if !timer_ids.is_empty() => {
                    let number = rng.usize(..timer_ids.len());
                    let id = timer_ids[number];
                    let was_pending = pending.extract_if(.., |timer| timer.1 == number).count() == 1;
                    assert_eq!(
                        run_on_stripe(&executor, move |state| state.context.cancel(id)),
                        was_pending,
                        "seed {seed}"
                    );
                }
                _ => {
                    simulation.advance(delay / 16);
                    pending.sort();
                    expected.extend(pending.extract_if(.., |timer| timer.0 <= simulation.now()));
                    assert_eq!(log.to_vec(), expected, "seed {seed}");
                }
            }
        }
        assert!(expected.len() > 100);
        assert_eq!(shutdown_and_verify(executor).cancelled, pending.len() as u64);
    }
}

#[test]
fn timer_id_of_another_stripe_cancels_nothing_and_a_periodic_timer_can_cancel_itself() {
    let simulation = Simulation::new();
    let [first, second] = [(); 2].map(|()| build_test_executor(create_simulated_builder(&simulation, 1)));
    let start_timer = |state: &mut TestState| {
        let id_cell = std::rc::Rc::new(std::cell::OnceCell::new());
        let timer_id_cell = id_cell.clone();
        let on_tick = move |state: &mut TestState| {
            state.tick_count += 1;
            if state.tick_count >= 3 {
                assert!(state.context.cancel(*timer_id_cell.get().unwrap()));
            }
        };
        *id_cell.get_or_init(|| state.context.every(ms(1), on_tick))
    };
    let foreign_id = run_on_stripe(&first, start_timer);
    let _ = run_on_stripe(&second, start_timer);
    assert!(!run_on_stripe(&second, move |state| state.context.cancel(foreign_id)));
    simulation.advance(HOUR);
    assert_eq!([&first, &second].map(|stage| run_on_stripe(stage, |state| state.tick_count)), [3, 3]);
}

#[test]
fn periodic_timer_does_not_drift_and_skips_or_catches_up_on_missed_ticks() {
    for (catches_up, expected) in [(false, &[10, 20, 55, 60, 70][..]), (true, &[10, 20, 55, 55, 55, 60, 70])] {
        let simulation = Simulation::new();
        let log = Log::default();
        let executor = build_test_executor(create_simulated_builder(&simulation, 1));
        let start = simulation.now();
        let timer_log = log.clone();
        let on_tick = move |state: &mut TestState| timer_log.push((state.context.now() - start).as_millis());
        run_on_stripe(&executor, move |TestState { context, .. }| {
            if catches_up { context.every_catching_up(ms(10), on_tick) } else { context.every(ms(10), on_tick) }
        });
        simulation.advance(ms(25));
        Group::new().with(&executor).quiesce(HOUR, || simulation.advance(ms(30))).unwrap();
        simulation.advance(ms(20));
        assert_eq!(log.to_vec(), expected);
    }
}

/// Sends each order and its cancellation to the venue through different stripes. The deliberate bug is the assumption
/// that the order arrives first.
fn run_racy_trade(simulation: &Simulation) -> Result<Vec<u64>, striped_executor::Error> {
    let venue = create_simulated_builder(simulation, 1).on_error(|_| ()).build_with(|_| Keyed::<u64, ()>::new())?;
    let traders = create_simulated_builder(simulation, 2).build()?;
    for order in 0..3 {
        let place_handle = venue.handle();
        let cancel_handle = venue.handle();
        traders.execute(At(0), move |()| {
            _ = place_handle.execute(0, move |open_orders| open_orders.extend([(order, ()), (order + 10, ())]));
        })?;
        traders.execute(At(1), move |()| {
            _ = cancel_handle.execute(0, move |open_orders| {
                if open_orders.remove(&order).is_none() {
                    panic_silently("unknown order");
                }
            });
        })?;
    }
    traders.flush()?;
    venue.submit(0, |open_orders| open_orders.keys().copied().collect())?.wait()
}

#[test]
fn seed_finds_an_injected_ordering_bug_is_reported_and_reproduces_it() {
    assert_eq!(run_racy_trade(&Simulation::new()).unwrap().len(), 3);
    let results = Vec::from_iter((0..40).map(|seed| run_racy_trade(&Simulation::seeded(seed))));
    assert!((5..35).contains(&results.iter().filter(|result| result.is_err()).count()), "{results:?}");
    for (seed, result) in results.into_iter().enumerate() {
        assert_eq!(
            std::thread::spawn(move || run_racy_trade(&Simulation::seeded(seed as u64))).join().unwrap(),
            result
        );
        if let Err(error) = result {
            assert!(error.to_string().contains(&format!("seeded({seed})")), "{error}");
        }
    }
}

#[test]
fn seeds_produce_exactly_the_interleavings_that_threads_allow() {
    let collect_interleavings = |order| {
        let run_with_seed = |seed| {
            let simulation = Simulation::seeded(seed);
            let log = Log::default();
            let executor = create_simulated_builder(&simulation, 2).order(order).build().unwrap();
            let [mut first, mut second] = [(); 2].map(|()| executor.producer());
            first.execute(At(0), log.create_task('a')).unwrap();
            second.execute(At(0), log.create_task('b')).unwrap();
            first.execute(At(1), log.create_task('x')).unwrap();
            simulation.run_until_idle();
            String::from_iter(log.to_vec())
        };
        Vec::from_iter(BTreeSet::from_iter((0..150).map(run_with_seed)))
    };
    assert_eq!(collect_interleavings(Order::Submission), ["abx", "axb", "xab"]);
    assert_eq!(collect_interleavings(Order::PerProducer), ["abx", "axb", "bax", "bxa", "xab", "xba"]);
}

#[test]
fn full_queues_awaits_and_shutdown_drive_the_simulation() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for simulation in create_simulations() {
        let builder =
            create_simulated_builder(&simulation, 2).lane_bytes(MIN_LANE_BYTES).unordered_capacity(4).helpers(0..=2);
        let executor = builder.build_with(|_| 0).unwrap();
        let log = Log::default();
        for key in 0..300 {
            executor.execute(key, |count| *count += 1).unwrap();
            while executor.try_execute(key, |count| *count += 1).is_err() {}
            runtime.block_on(executor.execute_async(key, |count| *count += 1)).unwrap();
            executor.execute_any(log.create_unordered_task(())).unwrap();
        }
        runtime.block_on(executor.flush_async()).unwrap();
        assert_eq!(runtime.block_on(executor.broadcast_async(|count| *count)).unwrap().iter().sum::<u64>(), 900);
        assert_eq!(log.len(), 300);
        executor.execute(At(1), |count| *count = 7).unwrap();
        assert_eq!(executor.shutdown_with_states().1[1], Some(7));
        assert_eq!(simulation.elapsed(), Duration::ZERO);
    }
}

#[test]
fn stages_that_flood_each_other_quiesce_and_a_self_resubmitting_task_terminates() {
    fn resubmit(state: &mut TestState) {
        _ = state.context.execute(0, resubmit);
    }
    for simulation in create_simulations() {
        let [orders, gateway] =
            [(); 2].map(|()| build_test_executor(create_simulated_builder(&simulation, 1).lane_bytes(MIN_LANE_BYTES)));
        for _ in 0..500 {
            let gateway_handle = gateway.handle();
            let orders_handle = orders.handle();
            let send_replies = move |_: &mut TestState| {
                for _ in 0..2 {
                    orders_handle.execute(0, |state| state.tick_count += 1).unwrap();
                }
            };
            orders.execute(0, move |_| gateway_handle.execute(0, send_replies).unwrap()).unwrap();
        }
        assert_eq!(
            Group::new()
                .with(&orders)
                .with(&gateway)
                .quiesce(HOUR, || run_on_stripe(&orders, |state| state.tick_count)),
            Ok(1000)
        );
        run_on_stripe(&orders, resubmit);
        assert!(shutdown_and_verify(orders).terminated);
        assert!(simulation.elapsed().is_zero());
    }
}

#[test]
fn quiesce_blocks_tasks_and_timers_of_other_executors_but_allows_requests_to_them() {
    for simulation in create_simulations() {
        let [feed, logger, orders] = [(); 3].map(|()| build_test_executor(create_simulated_builder(&simulation, 1)));
        let create_increment_task = |orders: striped_executor::Handle<TestState>| {
            move |_: &mut TestState| orders.execute(0, |state| state.tick_count += 1).unwrap()
        };
        feed.execute_after(0, ms(1), create_increment_task(orders.handle())).unwrap();
        simulation.run_until_idle();
        feed.execute(0, create_increment_task(orders.handle())).unwrap();
        let read_count = || run_on_stripe(&orders, |state| state.tick_count);
        let sample_counts = || {
            let initial_count = read_count();
            simulation.advance(ms(5));
            let count_after_advance = read_count();
            run_on_stripe(&logger, |_| ());
            [initial_count, count_after_advance, read_count()]
        };
        let counts = Group::new().with(&orders).quiesce(HOUR, sample_counts).unwrap();
        simulation.run_until_idle();
        assert_eq!(counts, [0; 3]);
        assert_eq!(read_count(), 2);
    }
}

#[test]
fn task_can_wait_for_another_stripe_while_a_third_stripe_waits_for_it() {
    for simulation in create_simulations() {
        let executor = build_test_executor(create_simulated_builder(&simulation, 3));
        let create_request_task = |stripe| {
            move |state: &mut TestState| state.context.submit(At(stripe), |state| state.context.index()).unwrap().wait()
        };
        let replies = [(0, 1), (2, 0)].map(|(from, to)| executor.submit(At(from), create_request_task(to)).unwrap());
        assert_eq!(replies.map(|reply| reply.wait().flatten()), [Ok(1), Ok(0)]);
    }
}

#[test]
fn no_seed_reports_a_deadlock_that_is_impossible_on_threads() {
    for seed in 0..30 {
        let simulation = Simulation::seeded(seed);
        let reply_log = Log::default();
        let executor = build_test_executor(create_simulated_builder(&simulation, 2));
        let log = reply_log.clone();
        let reverse_request = move |state: &mut TestState| log.push(state.context.submit(At(0), |_| 2).unwrap().wait());
        let request = |state: &mut TestState| {
            let reply = state.context.submit(At(1), |_| 1).unwrap();
            state.context.execute(At(1), reverse_request).unwrap();
            reply.wait()
        };
        assert_eq!(executor.submit(At(0), request).unwrap().wait().flatten(), Ok(1));
        simulation.run_until_idle();
        assert_eq!(reply_log.to_vec(), [Ok(2)], "seed {seed}");
    }
}

#[test]
fn unsatisfiable_wait_fails_immediately_and_a_timed_wait_advances_the_clock() {
    let simulation = Simulation::new();
    let executor = build_test_executor(create_simulated_builder(&simulation, 1));
    run_on_stripe(&executor, |state| state.context.every(Duration::from_secs(60), |state| state.tick_count += 1));
    let self_wait_result = run_on_stripe(&executor, |state| state.context.submit(0, |_| ()).unwrap().wait());
    assert_eq!(
        [self_wait_result, executor.wait_terminated(None)].map(|result| result.unwrap_err().kind()),
        [ErrorKind::Deadlock; 2]
    );
    assert_eq!(simulation.elapsed(), Duration::ZERO);
    let origin = Origin::now();
    assert_eq!(executor.wait_terminated(Some(HOUR)).unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(simulation.elapsed(), HOUR);
    assert_eq!(origin.elapsed(), HOUR);
    assert_eq!(run_on_stripe(&executor, |state| state.tick_count), 60);
    executor.execute_after(0, ms(5), |state| state.context.close()).unwrap();
    assert_eq!(executor.wait_terminated(Some(HOUR)), Ok(()));
    assert_eq!(simulation.elapsed(), HOUR + ms(5));
}

#[test]
fn another_thread_cannot_drive_the_simulation_and_loses_no_task() {
    let simulation = Simulation::new();
    let log = Log::default();
    let executor = create_simulated_builder(&simulation, 1).build().unwrap();
    let builder = create_simulated_builder(&simulation, 1);
    let handle = executor.handle();
    let task = log.create_task(());
    let call_from_other_thread =
        move || [handle.submit(0, task).unwrap().wait(), handle.flush(), builder.build().map(drop)];
    assert_eq!(
        std::thread::spawn(call_from_other_thread).join().unwrap().map(|result| result.unwrap_err().kind()),
        [ErrorKind::WrongThread; 3]
    );
    drop(simulation);
    assert_eq!(shutdown_and_verify(executor).completed, 1);
    assert_eq!(log.len(), 1);
}

#[test]
fn failed_build_panic_and_recovery_behave_as_on_threads() {
    let simulation = Simulation::new();
    let tokens = TokenCounter::default();
    let state_tokens = tokens.clone();
    let create_state = move |stripe| {
        let token = state_tokens.create_token();
        if stripe == 1 {
            panic_silently("no state");
        }
        token
    };
    let build_result = create_simulated_builder(&simulation, 3).on_error(|_| ()).build_with(create_state);
    assert_eq!(build_result.unwrap_err().stripe(), Some(1));
    assert_eq!(tokens.live_count(), 0);
    let executor: Executor<u8> = create_simulated_builder(&simulation, 1).build_with(|_| 0).unwrap();
    executor.execute(0, |_| panic_silently("in a task")).unwrap();
    let mut queued_reply = executor.submit(0, |state| *state).unwrap();
    assert_eq!(queued_reply.wait_timeout(HOUR).unwrap_err().kind(), ErrorKind::Poisoned);
    executor.recover(0, |state| *state = 9).unwrap();
    assert_eq!(queued_reply.wait(), Ok(9));
    assert_eq!(simulation.elapsed(), Duration::ZERO);
}

#[test]
fn stripe_that_is_poisoned_with_a_pending_timer_becomes_quiescent() {
    let simulation = Simulation::new();
    let executor = create_builder(1).simulated(&simulation).on_panic(|_| ()).build_with_context(ContextState).unwrap();
    executor
        .execute(0, |state| {
            state.0.after(ms(5), |_| ());
            panic_silently("after the timer");
        })
        .unwrap();
    simulation.advance(ms(10));
    assert_eq!(executor.stats().total.panicked, 1);
    assert_eq!(executor.stats().total.timers_fired, 0);
}

struct ContextState(striped_executor::Context<ContextState>);

#[test]
fn panicked_source_is_polled_again_at_the_next_drive() {
    let simulation = Simulation::new();
    let builder =
        create_builder(1).simulated(&simulation).on_panic(|_| ()).panic_policy(striped_executor::PanicPolicy::Continue);
    let executor = builder.build_with_context(ContextState).unwrap();
    executor
        .execute(0, |state| {
            _ = state.0.poll(|_| {
                panic_silently("always");
                true
            })
        })
        .unwrap();
    for drive_count in 1..=3 {
        simulation.run_until_idle();
        assert_eq!(executor.stats().total.panicked, drive_count);
    }
}

#[test]
fn thread_uses_the_real_clock_after_its_simulation_and_executors_are_dropped() {
    for seed in 0..20 {
        let simulation = if seed == 0 { Simulation::new() } else { Simulation::seeded(seed) };
        drop(create_builder(2).helpers(0..=seed as usize % 2).simulated(&simulation).build().unwrap());
        drop(simulation);
        let origin = striped_executor::Origin::now();
        std::thread::sleep(ms(2));
        assert!(origin.elapsed() >= ms(1), "seed {seed}");
    }
}

#[test]
fn timed_wait_for_non_terminating_work_times_out() {
    fn resubmit(state: &mut ContextState) {
        _ = state.0.execute(0, resubmit);
    }
    let simulation = Simulation::new();
    let executor = create_builder(1).simulated(&simulation).build_with_context(ContextState).unwrap();
    executor.execute(0, resubmit).unwrap();
    let drain_result = striped_executor::Group::new().with(&executor).drain(ms(1));
    assert_eq!(drain_result.unwrap_err().kind(), striped_executor::ErrorKind::Timeout);
    executor.abort();
}

/// Returns a trace of two producers at full lanes, unordered tasks, a map of timers and the profile's hot keys.
fn trace_loaded_stripe(creates_extra_map: bool) -> Vec<String> {
    let simulation = Simulation::seeded(5);
    let log = Log::default();
    let executor = build_test_executor(create_simulated_builder(&simulation, 2).lane_bytes(8192));
    let _extra_map = creates_extra_map.then(Keyed::<u8, ()>::new);
    let mut producers = [(); 2].map(|()| executor.producer());
    for number in 0..3000 {
        let task_log = log.clone();
        producers[number % 2].execute(number % 3, move |_| task_log.push(format!("ran {number}"))).unwrap();
        log.push(format!("sent {number}"));
        if number % 100 == 0 {
            executor.execute_any(log.create_unordered_task(format!("unordered {number}"))).unwrap();
        }
    }
    let set_timers =
        |state: &mut TestState| Keyed::from_iter((0..20).map(|index| (state.context.after(HOUR, |_| ()), index)));
    log.push(format!("{:?}", run_on_stripe(&executor, set_timers)));
    log.push(format!("{:?}", executor.profile().hot_keys));
    log.to_vec()
}

#[test]
fn seed_gives_the_same_result_regardless_of_addresses_and_earlier_runs() {
    let expected = trace_loaded_stripe(/* creates_extra_map */ true);
    let mut padding = Vec::new();
    for run in 1..10 {
        // The padding changes the addresses of each run's lanes.
        padding.push(vec![0_u8; 4096 + 320 * run]);
        let trace = trace_loaded_stripe(/* creates_extra_map */ false);
        assert!(trace == expected, "the trace of run {run} differs from the first trace");
    }
}
