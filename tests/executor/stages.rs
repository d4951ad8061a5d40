//! Executors whose tasks submit to each other: pipelines, cycles, draining and quiescing.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use striped_executor::{At, Cause, ErrorKind, Executor, Group, Handle, WhenUnorderedFull};

use crate::support::*;

fn build_stage<S: Default + Send + 'static>(name: &str) -> Executor<S> {
    create_builder(1).name(name).lane_bytes(4096).keep_states().build_with(|_| S::default()).unwrap()
}

/// Returns a task that asserts that the state equals `number`, and then increments it.
fn create_sequence_check(number: u64) -> impl FnOnce(&mut u64) + Send {
    move |next| assert_eq!(std::mem::replace(next, number + 1), number)
}

#[test]
fn cycle_that_multiplies_its_messages_completes_in_order() {
    const ORDER_COUNT: u64 = 30_000;
    for is_burst_inside in [false, true] {
        let manager = build_stage::<u64>("manager");
        let gateway = build_stage::<u64>("gateway");
        let manager_handle = manager.handle();
        let gateway_handle = gateway.handle();
        let send_order = move |order| {
            let manager_handle = manager_handle.clone();
            let send_reports = move |next_order: &mut u64| {
                create_sequence_check(order)(next_order);
                for report in 0..2 {
                    manager_handle.execute(0, create_sequence_check(2 * order + report)).unwrap();
                }
            };
            gateway_handle.execute(0, send_reports).unwrap();
        };
        if is_burst_inside {
            manager
                .execute(0, move |_| {
                    for order in 0..ORDER_COUNT {
                        send_order(order);
                    }
                })
                .unwrap();
        } else {
            let send_order = Arc::new(send_order);
            for order in 0..ORDER_COUNT {
                let send_order = Arc::clone(&send_order);
                manager.execute(0, move |_| send_order(order)).unwrap();
            }
        }
        Group::new().with(&manager).with(&gateway).drain(TEST_TIMEOUT).unwrap();
        assert_eq!([manager.stats().total.panicked, gateway.stats().total.panicked], [0, 0]);
        assert_eq!([shutdown_into_state(manager), shutdown_into_state(gateway)], [2 * ORDER_COUNT, ORDER_COUNT]);
    }
}

#[test]
fn stalled_stage_pauses_its_upstream_stage_except_urgent_tasks_and_is_named_in_the_alarm() {
    let alarms = Log::default();
    let second = build_stage::<u64>("second");
    let first = create_builder(1).lane_bytes(4096).starvation_threshold(ms(20)).on_starvation(alarms.create_handler());
    let first = first.build().unwrap();
    let blocker = block_stripe(&second, 0);
    let downstream = second.handle();
    let create_forwarding_task = |number| {
        let downstream = downstream.clone();
        move |(): &mut ()| downstream.execute(0, create_sequence_check(number)).unwrap()
    };
    // Back-pressure propagates to this thread and persists.
    let mut sent_count = 0;
    wait_until("an alarm names the second stage", || {
        sent_count +=
            fill_queue(|number| first.try_execute(0, create_forwarding_task(sent_count + number)).map_err(drop));
        alarms.to_vec().iter().any(|alarm| matches!(alarm.cause, Cause::HeldUp { executor: "second", stripe: 0, .. }))
    });
    assert!(sent_count < 1000, "{sent_count}");
    assert_eq!(first.urgent().submit(0, |()| 5).unwrap().wait(), Ok(5));
    drop(blocker);
    assert_eq!(shutdown_and_verify(first).panicked, 0);
    assert_eq!(shutdown_into_state(second), sent_count);
}

#[test]
fn inside_submit_beyond_inside_bytes_is_rejected_and_raises_an_alarm() {
    let alarms = Log::default();
    let builder = create_builder(1).lane_bytes(4096).inside_bytes(64 << 10).on_starvation(alarms.create_handler());
    let executor = builder.build_with(|_| 0).unwrap();
    let handle = executor.handle();
    let flood = move |_: &mut u64| {
        let mut number = 0;
        loop {
            if let Err(rejection) = handle.execute(0, create_sequence_check(number)) {
                return (number, rejection.to_string());
            }
            number += 1;
        }
    };
    let (accepted_count, error) = executor.submit(0, flood).unwrap().wait().unwrap();
    assert!(accepted_count > 1000, "{accepted_count}: {error}");
    assert!(error.contains("inside_bytes"), "{accepted_count}: {error}");
    wait_until("an `InsideLimit` alarm is raised", || {
        alarms.to_vec().iter().any(|alarm| alarm.cause == Cause::InsideLimit)
    });
    assert_eq!(shutdown_into_state(executor), accepted_count);
}

#[test]
fn shutdown_lets_a_transfer_complete() {
    let executor = create_builder(2).build_with(|_| 100_i64).unwrap();
    let handle = executor.handle();
    let debit = move |balance: &mut i64| {
        *balance -= 30;
        wait_until("the shutdown has begun", || handle.is_shutdown());
        handle.execute(At(1), |balance| *balance += 30).unwrap();
    };
    executor.execute(At(0), debit).unwrap();
    let (report, balances) = executor.shutdown_with_states();
    assert_eq!(verify_report(report).completed, 2);
    assert_eq!(balances, vec![Some(70), Some(130)]);
}

fn resubmit(handle: Handle, run_count: Arc<AtomicU64>) {
    let stripe = run_count.fetch_add(1, SeqCst) as usize % handle.stripe_count();
    let _ = handle.clone().execute(At(stripe), move |()| resubmit(handle, run_count));
}

#[test]
fn self_resubmitting_task_runs_up_to_the_hop_limit_during_shutdown() {
    let executor = create_builder(2).build().unwrap();
    let run_count = Arc::new(AtomicU64::new(0));
    let blocker = block_stripe(&executor, 0);
    resubmit(executor.handle(), Arc::clone(&run_count));
    executor.close();
    drop(blocker);
    shutdown_and_verify(executor);
    assert!(run_count.load(SeqCst) > 32, "{run_count:?}");
}

#[test]
fn drain_timeout_names_the_busy_stripe() {
    let idle = build_stage::<()>("idle");
    let busy = build_stage::<()>("busy");
    let group = Group::new().with(&idle).with(&busy);
    let blocker = block_stripe(&busy, 0);
    for error in [group.quiesce(ms(20), || ()).unwrap_err(), group.drain(ms(20)).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        assert!(error.to_string().ends_with("stripe 0 of busy"), "{error}");
    }
    assert_eq!(idle.execute(0, |()| ()).unwrap_err().kind(), ErrorKind::Closed);
    drop(blocker);
    group.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn a_quiesce_sees_no_transfer_in_flight_and_discards_no_outside_submit() {
    let new_builder = || create_builder(2).lane_bytes(4096);
    let [debit_stage, credit_stage] = [(); 2].map(|()| new_builder().build_with(|_| 0_i64).unwrap());
    let group = Group::new().with(&debit_stage).with(&credit_stage);
    let should_stop = AtomicBool::new(false);
    let sum_balances = |stage: &Executor<i64>| stage.broadcast(|balance| *balance).wait().unwrap().iter().sum::<i64>();
    let transfer_count = std::thread::scope(|scope| {
        let transfer = |key: u64| {
            let credit_handle = credit_stage.handle();
            debit_stage.execute(key, move |balance| {
                *balance -= 1;
                credit_handle.execute(key / 2, |balance| *balance += 1).unwrap();
            })
        };
        let should_stop = &should_stop;
        let sender = scope.spawn(move || {
            let mut sent_count = 0;
            while !should_stop.load(SeqCst) {
                transfer(sent_count).unwrap();
                sent_count += 1;
            }
            sent_count
        });
        let mut snapshots = Vec::new();
        wait_until("there are 30 distinct snapshots", || {
            snapshots.push(
                group.quiesce(TEST_TIMEOUT, || [sum_balances(&debit_stage), sum_balances(&credit_stage)]).unwrap(),
            );
            snapshots.dedup();
            snapshots.len() == 30
        });
        should_stop.store(true, SeqCst);
        assert!(snapshots.iter().all(|[debits, credits]| debits + credits == 0), "{snapshots:?}");
        sender.join().unwrap()
    });
    assert_eq!(group.quiesce(TEST_TIMEOUT, || sum_balances(&credit_stage)), Ok(transfer_count as i64));
}

#[test]
fn broadcasts_run_in_one_order_on_all_stripes() {
    let executor = create_builder(2).build_with(|_| Vec::new()).unwrap();
    std::thread::scope(|scope| {
        for (sender, executor) in [(0, &executor), (1, &executor)] {
            scope.spawn(move || {
                for round in 0..1000 {
                    let barrier = Barrier::new(2);
                    executor
                        .broadcast(move |history| {
                            barrier.wait();
                            history.push((sender, round));
                        })
                        .wait()
                        .unwrap();
                }
            });
        }
    });
    let (_, histories) = executor.shutdown_with_states();
    assert_eq!(histories[0], histories[1]);
    assert_eq!(histories[0].as_ref().unwrap().len(), 2000);
}

#[test]
fn stripe_with_a_permanent_inside_backlog_still_runs_outside_tasks() {
    fn resubmit_until_stopped(handle: Handle<bool>) {
        handle
            .clone()
            .execute(0, move |should_stop| {
                if !*should_stop {
                    resubmit_until_stopped(handle);
                }
            })
            .unwrap();
    }
    let executor = build_stage::<bool>("looping");
    let handle = executor.handle();
    let start_loops = move |_: &mut bool| {
        for _ in 0..1000 {
            resubmit_until_stopped(handle.clone());
        }
    };
    executor.submit(0, start_loops).unwrap().wait().unwrap();
    for _ in 0..200 {
        executor.execute(0, |_| ()).unwrap();
    }
    executor.execute(0, |should_stop| *should_stop = true).unwrap();
    Group::new().with(&executor).drain(TEST_TIMEOUT).unwrap();
    assert!(shutdown_into_state(executor));
}

#[test]
fn stripe_and_helper_that_flood_each_other_both_make_progress() {
    let builder = create_builder(1).lane_bytes(4096).reserve_for_keyed([0]).helpers(1..=1).unordered_capacity(4);
    let executor = builder.build_with(|_| 0).unwrap();
    let handle = executor.handle();
    let helper_handle = executor.handle();
    let flood = move |_: &mut u64| {
        let flood_stripe = move || {
            for number in 0..1000 {
                helper_handle.execute(0, create_sequence_check(number)).unwrap();
            }
        };
        handle.execute_any(flood_stripe).unwrap();
        for _ in 0..100 {
            handle.execute_any(|| ()).unwrap();
        }
    };
    executor.execute(0, flood).unwrap();
    Group::new().with(&executor).quiesce(TEST_TIMEOUT, || ()).unwrap();
    assert_eq!(shutdown_into_state(executor), 1000);
}

#[test]
fn caller_run_task_counts_as_inside_the_group() {
    for is_drain in [true, false] {
        let builder = create_builder(1).unordered_capacity(1).when_unordered_full(WhenUnorderedFull::RunOnCaller);
        let debits = builder.build().unwrap();
        let credits = create_builder(1).build_with(|_| 0_u64).unwrap();
        let entered = Gate::default();
        let blocker = block_stripe(&debits, 0);
        debits.execute_any(|| ()).unwrap();
        let task_entered = entered.clone();
        let next_stage = credits.handle();
        let probe = credits.handle();
        let credit = move || {
            task_entered.open();
            // A submit from another thread is an outside submit, so its rejection shows that admission has closed.
            let is_rejected = || probe.try_execute(0, |_| ()).is_err() && probe.stats().total.queued == 0;
            std::thread::scope(|scope| {
                scope.spawn(|| wait_until("outside submits are rejected", is_rejected));
            });
            next_stage.execute(0, |balance| *balance += 30).unwrap();
        };
        std::thread::scope(|scope| {
            scope.spawn(|| debits.execute_any(credit).unwrap());
            entered.wait();
            drop(blocker);
            let group = Group::new().with(&debits).with(&credits);
            if is_drain {
                group.drain(TEST_TIMEOUT).unwrap();
            } else {
                group.quiesce(TEST_TIMEOUT, || ()).unwrap();
            }
        });
        assert_eq!(shutdown_into_state(credits), 30);
        assert_eq!(shutdown_and_verify(debits).panicked, 0);
    }
}

#[test]
fn idle_lanes_release_their_overflow_memory() {
    // One flood fits in `inside_bytes`, even with the 32-byte records of a host that has no trusted counter.
    const TASK_COUNT: u64 = 6000;
    let sink = create_builder(1).lane_bytes(8192).inside_bytes(256 << 10).build_with(|_| 0_u64).unwrap();
    let senders = create_builder(12).build().unwrap();
    for sender in 0..12 {
        let blocker = block_stripe(&sink, 0);
        let handle = sink.handle();
        let flood = move |(): &mut ()| (0..TASK_COUNT).try_for_each(|_| handle.execute(0, |count| *count += 1)).is_ok();
        assert!(
            senders.submit(At(sender), flood).unwrap().wait().unwrap(),
            "a submit from stripe {sender} was rejected"
        );
        drop(blocker);
        sink.flush().unwrap();
    }
    assert_eq!(shutdown_into_state(sink), 12 * TASK_COUNT);
}
