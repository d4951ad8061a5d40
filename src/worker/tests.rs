//! Tests that step a worker under a manual clock, so that each takes its code path deterministically.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::stripe_worker::Step;
use super::{PoolRunner, StripeWorker};
use crate::executor::assemble_executor;
use crate::os::clock::Clock;
use crate::placement::{ResolvedPlacement, WorkerPlacement};
use crate::runtime::{RoleGuard, TaskRunner};
use crate::{Builder, Executor, Handle, Idle, Order, PanicPolicy, Timing};

/// One tick of the manual clock is one nanosecond.
const MICROSECOND: u64 = 1000;
const MILLISECOND: u64 = 1000 * MICROSECOND;
const LEAN_AND_DEFAULT_MODES: [(Timing, Order); 2] =
    [(Timing::Off, Order::PerProducer), (Timing::Every, Order::Submission)];

/// The manual clock, and the name and start time of each task or hook that has run.
#[derive(Clone)]
struct RunLog {
    ticks: &'static AtomicU64,
    entries: Arc<Mutex<Vec<(&'static str, u64)>>>,
}

impl RunLog {
    fn get_now_ns(&self) -> u64 {
        self.ticks.load(Relaxed)
    }

    fn advance_clock(&self, duration_ns: u64) {
        self.ticks.fetch_add(duration_ns, Relaxed);
    }

    /// Appends an entry, and advances the clock by `cost_ns`.
    fn record_run(&self, name: &'static str, cost_ns: u64) {
        let started_at = self.ticks.fetch_add(cost_ns, Relaxed);
        self.entries.lock().unwrap().push((name, started_at));
    }

    fn make_task(&self, name: &'static str, cost_ns: u64) -> impl FnOnce(&mut ()) + Send + use<> {
        let log = self.clone();
        move |()| log.record_run(name, cost_ns)
    }

    fn list_names(&self) -> Vec<&'static str> {
        self.entries.lock().unwrap().iter().map(|&(name, _)| name).collect()
    }

    fn list_start_times(&self, requested_name: &str) -> Vec<u64> {
        let entries = self.entries.lock().unwrap();
        entries.iter().filter(|&&(name, _)| name == requested_name).map(|&(_, started_at)| started_at).collect()
    }
}

struct Fixture<'a> {
    worker: StripeWorker<'a, ()>,
    handle: &'a Handle,
    log: RunLog,
}

/// Runs `test` with an executor of one stripe, whose worker runs on the calling thread.
fn run_with_fixture(configure: impl FnOnce(Builder, &RunLog) -> Builder, test: impl FnOnce(&mut Fixture<'_>)) {
    let (clock, ticks) = Clock::new_manual();
    let log = RunLog { ticks, entries: Arc::default() };
    let placement = ResolvedPlacement {
        stripes: vec![(WorkerPlacement { idle: Idle::Adaptive, ..WorkerPlacement::UNPINNED }, None)],
        ..ResolvedPlacement::default()
    };
    let builder = configure(Executor::builder().on_panic(|_| ()), &log);
    let (handle, launch) = assemble_executor(builder, placement, clock, |_, _| Ok(())).unwrap();
    let mut lanes = launch.stripe_lanes[0].try_lock().unwrap();
    let runner = TaskRunner::new(&launch.core, 0);
    let _role_guard = RoleGuard::enter_worker(&runner.context);
    let mut worker = StripeWorker::new(PoolRunner::new(runner), &mut lanes, &launch.lifecycle);
    let is_replacement = false;
    worker.stripe.core.start(is_replacement, || Ok(())).unwrap();
    test(&mut Fixture { worker, handle: &handle, log });
}

fn keep_defaults(builder: Builder, _: &RunLog) -> Builder {
    builder
}

impl Fixture<'_> {
    /// Runs rounds of 10 ns each until the worker would park.
    fn run_until_parked(&mut self) {
        for _ in 0..100_000 {
            self.log.advance_clock(10);
            if let Step::Park { .. } = self.worker.step() {
                return;
            }
        }
        panic!("the worker did not park within 100,000 rounds");
    }

    fn run_rounds(&mut self, round_count: usize, round_cost_ns: u64) {
        for _ in 0..round_count {
            self.log.advance_clock(round_cost_ns);
            self.worker.step();
        }
    }

    fn is_signalled(&self) -> bool {
        self.worker.pool.runner.worker.doorbell.is_signalled()
    }
}

/// Panics without calling the panic hook.
fn inject_panic() -> ! {
    std::panic::resume_unwind(Box::new("injected panic"));
}

#[test]
fn a_polled_lane_does_not_notify_and_the_lane_of_a_parked_worker_does() {
    run_with_fixture(keep_defaults, |fixture| {
        let mut producer = fixture.handle.producer();
        for _ in 0..3 {
            producer.execute(0, |()| ()).unwrap();
            assert!(fixture.is_signalled());
            fixture.run_rounds(3, 0);
            producer.execute(0, |()| ()).unwrap();
            assert!(!fixture.is_signalled());
            let idle_since = fixture.log.get_now_ns();
            fixture.run_until_parked();
            // The short spin and the grace period, each rounded up to a reading of the clock.
            let idle_ns = fixture.log.get_now_ns() - idle_since;
            assert!((70 * MICROSECOND..160 * MICROSECOND).contains(&idle_ns));
        }
    });
}

#[test]
fn a_panic_in_the_first_round_after_a_park_does_not_disable_notifications() {
    for does_hook_panic in [false, true] {
        let hook = move |(): &mut ()| {
            if does_hook_panic {
                inject_panic();
            }
        };
        let configure = |builder: Builder, _: &RunLog| builder.panic_policy(PanicPolicy::Continue).on_batch_end(hook);
        run_with_fixture(configure, |fixture| {
            let mut first_producer = fixture.handle.producer();
            let mut second_producer = fixture.handle.producer();
            for _ in 0..3 {
                fixture.run_until_parked();
                first_producer.execute(0, |()| ()).unwrap();
                assert!(fixture.is_signalled());
                second_producer.execute(0, |()| inject_panic()).unwrap();
            }
        });
    }
}

#[test]
fn slow_or_fast_keyed_tasks_do_not_starve_the_hook_or_unordered_tasks() {
    for (timing, order) in LEAN_AND_DEFAULT_MODES {
        for cost_ns in [300, 30 * MICROSECOND, MILLISECOND] {
            let configure = |builder: Builder, log: &RunLog| {
                let log = log.clone();
                let hook = move |(): &mut ()| log.record_run("hook", 0);
                builder.timing(timing).order(order).lane_bytes(1 << 20).on_batch_end(hook)
            };
            run_with_fixture(configure, |fixture| {
                let handle = fixture.handle;
                let log = &fixture.log;
                for _ in 0..5000 {
                    handle.execute(0, log.make_task("keyed", cost_ns)).unwrap();
                }
                // Unordered tasks from this thread would go to the worker's local deque.
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        for _ in 0..20 {
                            let log = log.clone();
                            handle.execute_any(move || log.record_run("unordered", 0)).unwrap();
                        }
                    });
                });
                fixture.run_until_parked();
                let max_allowed_gap = (100 * MICROSECOND).max(cost_ns + MICROSECOND);
                for name in ["unordered", "hook"] {
                    let start_times = fixture.log.list_start_times(name);
                    let longest_gap = start_times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
                    assert!(start_times.len() >= 20, "{name}, {timing:?}: {} runs", start_times.len());
                    assert!(longest_gap <= max_allowed_gap, "{name}, {timing:?}: a gap of {longest_gap} ns");
                }
            });
        }
    }
}

#[test]
fn a_normal_task_runs_after_64_urgent_tasks_or_one_time_slice() {
    for (timing, order) in LEAN_AND_DEFAULT_MODES {
        for (cost_ns, expected_lengths) in [(0, 64..=64), (10 * MICROSECOND, 4..=7), (MILLISECOND, 1..=1)] {
            let configure = |builder: Builder, _: &RunLog| builder.timing(timing).order(order);
            run_with_fixture(configure, |fixture| {
                for _ in 0..3 {
                    fixture.handle.execute(0, fixture.log.make_task("normal", 0)).unwrap();
                }
                for _ in 0..300 {
                    fixture.handle.urgent().execute(0, fixture.log.make_task("urgent", cost_ns)).unwrap();
                }
                fixture.run_rounds(1, 0);
                fixture.handle.core().begin_draining();
                while fixture.worker.step() != Step::Done {}
                let names = fixture.log.list_names();
                let streak_lengths = Vec::from_iter(names.split(|&name| name == "normal").map(<[_]>::len).take(3));
                assert!(
                    streak_lengths.iter().all(|length| expected_lengths.contains(length)),
                    "{timing:?}: {streak_lengths:?}"
                );
            });
        }
    }
}

#[test]
fn an_open_batch_runs_after_half_the_starvation_threshold_regardless_of_other_work() {
    for other_work in ["none", "idle hook", "tasks"] {
        let configure = |builder: Builder, _: &RunLog| {
            let builder = builder.order(Order::PerProducer).starvation_threshold(Duration::from_millis(80));
            if other_work == "idle hook" { builder.on_idle(|()| true) } else { builder }
        };
        let round_cost_ns = if other_work == "none" { 100 } else { 10 * MICROSECOND };
        run_with_fixture(configure, |fixture| {
            let mut other_producer = fixture.handle.producer();
            fixture.handle.producer().batch(|batch| {
                batch.execute(0, fixture.log.make_task("batched", 0)).unwrap();
                while fixture.log.list_names().is_empty() && fixture.log.get_now_ns() < 80 * MILLISECOND {
                    if other_work == "tasks" {
                        other_producer.execute(0, |()| ()).unwrap();
                    }
                    match fixture.worker.step() {
                        Step::Park { deadline } => fixture.log.ticks.store(deadline.0, Relaxed),
                        _ => fixture.log.advance_clock(round_cost_ns),
                    }
                }
            });
            let start_times = fixture.log.list_start_times("batched");
            assert_eq!(start_times.len(), 1, "{other_work}");
            assert!((40 * MILLISECOND..43 * MILLISECOND).contains(&start_times[0]), "{other_work}");
        });
    }
}

#[test]
fn with_many_lanes_the_idle_ones_become_dormant_and_keep_their_order() {
    run_with_fixture(keep_defaults, |fixture| {
        let mut producers = Vec::from_iter((0..20).map(|_| fixture.handle.producer()));
        for producer in &mut producers {
            producer.execute(0, |()| ()).unwrap();
        }
        for _ in 0..500 {
            producers[0].execute(0, |()| ()).unwrap();
            fixture.run_rounds(2, 5 * MICROSECOND);
        }
        assert_eq!(fixture.worker.stripe.core.lanes.normal.count_watched_lanes(), 1);
        producers[7].execute(0, fixture.log.make_task("first", 0)).unwrap();
        producers[0].execute(0, fixture.log.make_task("second", 0)).unwrap();
        fixture.run_rounds(3, 0);
        assert_eq!(fixture.log.list_names(), ["first", "second"]);
    });
}

#[test]
fn tasks_count_as_a_feed_but_broadcasts_flushes_and_hooks_do_not() {
    for (work, is_feed) in [("tasks", true), ("broadcasts", false), ("flushes", false), ("hooks", false)] {
        let configure = |builder: Builder, log: &RunLog| {
            let ticks = log.ticks;
            let last_period = AtomicU64::new(0);
            let find_work_every_2_ms = move |(): &mut ()| {
                let period = ticks.load(Relaxed) / (2 * MILLISECOND);
                last_period.swap(period, Relaxed) != period
            };
            if work == "hooks" { builder.on_idle(find_work_every_2_ms) } else { builder }
        };
        run_with_fixture(configure, |fixture| {
            let mut parked_after_message = [false; 20];
            for has_parked in &mut parked_after_message {
                match work {
                    "tasks" => fixture.handle.execute(0, |()| ()).unwrap(),
                    "broadcasts" => {
                        let _ = fixture.handle.broadcast(|()| ());
                    }
                    _ => fixture.handle.flush_stripes([0], Some(Duration::ZERO)).unwrap(),
                }
                for _ in 0..20_000 {
                    fixture.log.advance_clock(100);
                    *has_parked |= fixture.worker.step() != Step::Again;
                }
            }
            assert!(parked_after_message[5], "{work}");
            assert_eq!(parked_after_message[19], !is_feed, "{work}");
            // In every case, the worker parks within a second.
            fixture.log.advance_clock(990 * MILLISECOND);
            fixture.run_until_parked();
        });
    }
}

#[test]
fn an_idle_hook_that_always_panics_does_not_prevent_parking() {
    run_with_fixture(|builder, _| builder.on_idle(|()| inject_panic()), |fixture| fixture.run_until_parked());
}

#[test]
fn detecting_a_paused_stripe_does_not_take_the_lock_of_the_wait_graph() {
    const TIMEOUT: Duration = Duration::from_secs(60);
    let build = |name| {
        let builder = Executor::builder().name(name).stripes(1).idle(Idle::Park).on_starvation(|_| ());
        builder.starvation_threshold(Duration::from_millis(1)).build().unwrap()
    };
    let upstream = build("upstream");
    let downstream = build("downstream");
    let (release_sender, release_receiver) = std::sync::mpsc::channel::<()>();
    downstream
        .execute(0, move |()| {
            let _ = release_receiver.recv();
        })
        .unwrap();
    let next_stage = downstream.handle();
    let overflow_lane = move |(): &mut ()| {
        for _ in 0..50_000 {
            next_stage.execute(0, |()| ()).unwrap();
        }
    };
    upstream.submit(0, overflow_lane).unwrap().wait().unwrap();
    upstream.execute(0, |()| ()).unwrap();
    let handle = upstream.handle();
    let is_pause_detected = move || {
        let expected = crate::Cause::HeldUp { executor: "downstream", stripe: 0 };
        handle.detect_starvation().iter().any(|alarm| alarm.cause == expected)
    };
    let started_at = std::time::Instant::now();
    while !is_pause_detected() {
        assert!(started_at.elapsed() < TIMEOUT, "the pause was not detected");
        std::thread::sleep(Duration::from_millis(1));
    }

    let graph_guard = crate::wait::WaitGraph::get_global().hold_lock();
    let (result_sender, result_receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        // Time in which the monitor was delayed does not count as a stall, so one call can miss it.
        while !is_pause_detected() && started_at.elapsed() < TIMEOUT {
            std::thread::yield_now();
        }
        let _ = result_sender.send(());
    });
    let outcome = result_receiver.recv_timeout(TIMEOUT / 2);
    drop(graph_guard);
    drop(release_sender);
    assert_eq!(outcome, Ok(()));
}

#[test]
fn warm_up_tasks_from_several_producers_do_not_keep_a_worker_from_parking() {
    for has_source in [false, true] {
        run_with_fixture(keep_defaults, |fixture| {
            if has_source {
                fixture.worker.stripe.core.timers.sources.add(|()| false);
            }
            let mut producers = [(); 5].map(|()| fixture.handle.producer());
            for producer in &mut producers {
                producer.execute(0, |()| ()).unwrap();
            }
            let started_at = fixture.log.get_now_ns();
            // A warm-up task arrives about every 10 µs, which is less than the grace period.
            for round in 0.. {
                producers[round / 1000 % 5].keep_warm(|producer| producer.execute(0, |()| ()).unwrap());
                fixture.log.advance_clock(10);
                if let Step::Park { .. } = fixture.worker.step() {
                    break;
                }
                assert!(fixture.log.get_now_ns() - started_at < MILLISECOND, "has_source: {has_source}");
            }
            assert!(fixture.handle.stats().total.warm_ups >= 5);
        });
    }
}
