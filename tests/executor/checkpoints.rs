//! Checkpoints: the cut that their hooks see, and the work that continues meanwhile.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use striped_executor::{
    At, Builder, Context, ErrorKind, Executor, Group, Handle, Order, Simulation, Timing, WhenUnorderedFull,
};

use crate::support::*;

/// Each hook's offset, and its stripe's count.
pub type HookLog = Log<(u64, i64)>;

pub fn build_counters(builder: Builder<i64>, log: &HookLog) -> Executor<i64> {
    let log = log.clone();
    let log_count = move |count: &mut i64, offset| {
        log.push((offset, *count));
        Ok::<(), Infallible>(())
    };
    builder.on_checkpoint(log_count).build_with(|_| 0).unwrap()
}

pub fn sum_counts(log: &HookLog, offset: u64) -> i64 {
    log.to_vec().into_iter().filter(|entry| entry.0 == offset).map(|(_, count)| count).sum()
}

/// Increments a count in each of `hop_count` tasks, which alternate between the two executors and their stripes.
fn forward(handles: [Handle<i64>; 2], hop_count: usize) {
    let [current, next] = handles;
    let task_handle = current.clone();
    let increment = move |count: &mut i64| {
        *count += 1;
        if hop_count > 1 {
            forward([next, task_handle], hop_count - 1);
        }
    };
    current.execute(At(hop_count / 2), increment).unwrap();
}

#[test]
fn hooks_see_exactly_the_earlier_submits_with_several_checkpoints_in_flight() {
    let lean_builder = create_builder(2).timing(Timing::Off).order(Order::PerProducer);
    for builder in IdleMode::ALL.map(|mode| mode.create_builder(2)).into_iter().chain([lean_builder]) {
        let log = HookLog::default();
        let executor = build_counters(builder.lane_bytes(4096), &log);
        let mut producer = executor.producer();
        let mut replies = Vec::new();
        for submitted_count in 1..=3000 {
            let key = submitted_count;
            if submitted_count % 3 == 0 {
                executor.execute(key, |count| *count += 1).unwrap();
            } else {
                producer.execute(key, |count| *count += 1).unwrap();
            }
            if submitted_count % 97 < 2 {
                replies.push((submitted_count, producer.start_checkpoint(submitted_count).unwrap()));
            }
        }
        for (offset, reply) in replies {
            assert_eq!(reply.wait(), Ok(offset));
            assert_eq!(sum_counts(&log, offset), offset as i64);
        }
        assert!(log.to_vec().is_sorted_by_key(|entry| entry.0));
        shutdown_and_verify(executor);
    }
}

#[test]
fn hooks_see_the_inside_submits_of_a_cycle_of_executors() {
    let simulations = Vec::from_iter((0..8).map(Simulation::seeded));
    for simulation in simulations.iter().map(Some).chain([None]) {
        let log = HookLog::default();
        let executors = [(); 2].map(|()| build_counters(create_builder(2).simulated(simulation), &log));
        let group = Group::new().with(&executors[0]).with(&executors[1]);
        let start_round = |round| {
            forward(executors.each_ref().map(|executor| executor.handle()), 7);
            group.start_checkpoint(round).unwrap()
        };
        for reply in Vec::from_iter((1..=20).map(start_round)) {
            let round = reply.wait().unwrap();
            assert_eq!(sum_counts(&log, round), 7 * round as i64);
        }
        group.drain(TEST_TIMEOUT).unwrap();
    }
}

#[test]
fn no_hook_sees_half_of_a_concurrent_transfer() {
    let log = HookLog::default();
    let executor = build_counters(create_builder(3).lane_bytes(MIN_LANE_BYTES), &log);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for seed in 0..2 {
            let (handle, is_done) = (executor.handle(), &is_done);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                while !is_done.load(SeqCst) {
                    submit_random_transfer(&handle, &mut random);
                }
            });
        }
        let results = Vec::from_iter((0..40).map(|offset| executor.start_checkpoint(offset).unwrap().wait()));
        is_done.store(true, SeqCst);
        assert_eq!(results, Vec::from_iter((0..40).map(Ok)));
    });
    assert_eq!(log.len(), 3 * 40);
    assert!((0..40).all(|offset| sum_counts(&log, offset) == 0), "{:?}", log.to_vec());
    shutdown_and_verify(executor);
}

fn submit_random_transfer(handle: &Handle<i64>, random: &mut fastrand::Rng) {
    let [from, to] = [(); 2].map(|()| At(random.usize(..3)));
    let inside_handle = handle.clone();
    let transfer_jointly = move |handle: &Handle<i64>| {
        let transfer = |states: &mut striped_executor::States<'_, i64>| {
            states[0] -= 1;
            states[1] += 1;
        };
        handle.execute_multi([from, to], transfer).unwrap();
    };
    match random.u8(..4) {
        0 => transfer_jointly(handle),
        1 => handle.execute(to, move |_| transfer_jointly(&inside_handle)).unwrap(),
        2 => handle.execute_any(move || transfer_jointly(&inside_handle)).unwrap(),
        _ => {
            let transfer_by_hop = move |balance: &mut i64| {
                *balance -= 1;
                inside_handle.execute(to, |balance| *balance += 1).unwrap();
            };
            handle.execute(from, transfer_by_hop).unwrap();
        }
    }
}

#[test]
fn later_tasks_wait_while_urgent_tasks_and_timers_run() {
    let log = HookLog::default();
    let executor = build_counters(create_builder(2), &log);
    let blocker = block_stripe(&executor, 1);
    let timer_gate = Gate::default();
    let fired_gate = timer_gate.clone();
    executor.execute_after(At(0), ms(5), move |_| fired_gate.open()).unwrap();
    let mut checkpoint = executor.start_checkpoint(1).unwrap();
    let mut later_reply = executor.submit(At(0), |count| *count += 1).unwrap();
    let handle = executor.handle();
    executor.execute_any(move || handle.execute(At(0), |count| *count += 10).unwrap()).unwrap();

    assert_eq!(executor.urgent().submit(At(0), |count| *count).unwrap().wait(), Ok(0));
    timer_gate.wait();
    assert!(!checkpoint.try_cancel() && checkpoint.try_take().is_none() && later_reply.try_take().is_none());
    drop(blocker);
    assert_eq!(checkpoint.wait(), Ok(1));
    assert_eq!(log.to_vec(), [(1, 0), (1, 0)]);
    assert_eq!(shutdown_and_verify(executor).completed, 7);
}

#[test]
fn hooks_see_earlier_unordered_tasks_on_helpers() {
    let log = HookLog::default();
    let executor = build_counters(create_builder(1).helpers(1..=1).reserve_for_keyed([0]).unordered_capacity(4), &log);
    let (handle, gate) = (executor.handle(), Gate::default());
    let task_gate = gate.clone();
    let increment_later = move || {
        task_gate.wait();
        handle.execute(0, |count| *count += 1).unwrap();
    };
    executor.execute_any(increment_later).unwrap();
    let checkpoint = executor.start_checkpoint(1).unwrap();
    assert_eq!(fill_queue(|_| executor.request().execute_any(|| ()).try_send()), 4);
    gate.open();
    executor.execute_any(|| ()).unwrap();
    assert_eq!(checkpoint.wait(), Ok(1));
    assert_eq!(log.to_vec(), [(1, 1)]);
    assert_eq!(shutdown_and_verify(executor).completed, 7);
}

#[test]
fn a_checkpoint_completes_while_timers_saturate_every_stripe() {
    let is_done = Arc::new(AtomicBool::new(false));
    let is_test_done = Arc::clone(&is_done);
    let start_timer = move |context: Context<()>| {
        let is_done = Arc::clone(&is_done);
        let spin_until_done = move |(): &mut ()| spin_micros(if is_done.load(SeqCst) { 0 } else { 20 });
        context.every(std::time::Duration::from_nanos(1), spin_until_done);
    };
    let executor = create_builder(2).build_with_context(start_timer).unwrap();
    assert_eq!(executor.start_checkpoint(1).unwrap().wait(), Ok(1));
    is_test_done.store(true, SeqCst);
}

#[test]
fn sources_are_suspended_during_a_checkpoint() {
    let poll_log = Log::default();
    let source_log = poll_log.clone();
    let add_source = move |context: Context<()>| {
        let source_log = source_log.clone();
        if context.index() == 0 {
            context.poll(move |()| {
                source_log.push(());
                false
            });
        }
    };
    let executor = create_builder(2).build_with_context(add_source).unwrap();
    let blocker = block_stripe(&executor, 1);
    let checkpoint = executor.start_checkpoint(1).unwrap();
    executor.urgent().submit(At(0), |()| ()).unwrap().wait().unwrap();
    let poll_count = poll_log.len();
    std::thread::sleep(ms(10));
    assert_eq!(poll_log.len(), poll_count);
    drop(blocker);
    checkpoint.wait().unwrap();
    poll_log.wait_for_entries(poll_count + 3);
}

#[test]
fn the_hook_follows_the_batch_end_hook_and_its_submits() {
    let simulation = Simulation::new();
    let (log, downstream_log) = (HookLog::default(), HookLog::default());
    let downstream = build_counters(create_builder(1).simulated(&simulation), &downstream_log);
    let handle = downstream.handle();
    let send_batch = move |count: &mut i64| {
        let row_count = std::mem::take(count);
        handle.execute(0, move |total| *total += row_count).unwrap();
    };
    let builder = create_builder(1).simulated(&simulation).on_batch_end(send_batch).batch_limit(100, TEST_TIMEOUT);
    let upstream = build_counters(builder, &log);
    (0..5).for_each(|_| upstream.execute(0, |count| *count += 1).unwrap());
    let checkpoint = Group::new().with(&upstream).with(&downstream).start_checkpoint(1).unwrap();
    upstream.execute(0, |count| *count += 1).unwrap();
    checkpoint.wait().unwrap();
    assert_eq!((log.to_vec(), downstream_log.to_vec()), (vec![(1, 0)], vec![(1, 5)]));
}

#[test]
fn a_shutdown_and_a_quiesce_wait_for_the_checkpoints_in_flight() {
    let log = HookLog::default();
    let executor = build_counters(create_builder(2), &log);
    drop(executor.start_checkpoint(1).unwrap());
    assert_eq!(Group::new().with(&executor).quiesce(TEST_TIMEOUT, || log.len()), Ok(2));

    let blocker = block_stripe(&executor, 0);
    let replies = [2, 3].map(|offset| executor.start_checkpoint(offset).unwrap());
    executor.close();
    assert_eq!(executor.start_checkpoint(4).unwrap_err().kind(), ErrorKind::Closed);
    drop(blocker);
    shutdown_and_verify(executor);
    assert_eq!(replies.map(|mut reply| reply.try_take()), [Some(Ok(2)), Some(Ok(3))]);
}

#[test]
fn a_task_does_not_take_over_a_lane_that_has_a_gate() {
    let log = HookLog::default();
    let executor = build_counters(create_builder(2), &log);
    let blocker = block_stripe(&executor, 0);
    let handle = executor.handle();
    executor.execute(At(0), move |_| handle.execute(At(1), |count| *count += 1).unwrap()).unwrap();
    let checkpoint = executor.start_checkpoint(1).unwrap();
    let handle = executor.handle();
    std::thread::spawn(move || handle.execute(At(1), |count| *count += 10).unwrap()).join().unwrap();
    drop(blocker);
    assert_eq!(checkpoint.wait(), Ok(1));
    assert_eq!(sum_counts(&log, 1), 1);
}

#[test]
fn an_urgent_task_waits_for_capacity_instead_of_running_on_its_caller() {
    let simulation = Simulation::new();
    let builder = create_builder(1).simulated(&simulation).unordered_capacity(1);
    let executor = builder.when_unordered_full(WhenUnorderedFull::RunOnCaller).build().unwrap();
    let checkpoint = executor.start_checkpoint(1).unwrap();
    fill_queue(|_| executor.urgent().request().execute_any(|| ()).try_send());
    executor.urgent().execute_any(|| ()).unwrap();
    assert_eq!(checkpoint.wait(), Ok(1));
    shutdown_and_verify(executor);
}

#[test]
fn back_pressure_through_an_executor_outside_the_checkpoint_does_not_block_it() {
    let [member, other] =
        [2, 1].map(|stripe_count| create_builder(stripe_count).lane_bytes(MIN_LANE_BYTES).build().unwrap());
    let blocker = block_stripe(&member, 0);
    fill_queue(|_| {
        let (member_handle, other_handle) = (member.handle(), other.handle());
        let submit_burst = move |(): &mut ()| {
            for member_handle in std::iter::repeat_n(member_handle, 100) {
                other_handle.execute(0, move |()| member_handle.execute(At(1), |()| ()).unwrap()).unwrap();
            }
        };
        member.try_execute(At(0), submit_burst)
    });
    let checkpoint = member.start_checkpoint(1).unwrap();
    drop(blocker);
    assert_eq!(checkpoint.wait(), Ok(1));
    Group::new().with(&member).with(&other).drain(TEST_TIMEOUT).unwrap();
}
