use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use striped_executor::{Builder, ErrorKind, Executor, PanicPolicy};

use crate::support::*;

#[test]
fn start_and_stop_listeners_run_on_the_stripe_thread_for_each_state() {
    let log = Log::default();
    let create_listener = |event| {
        let log = log.clone();
        move |stripe: usize, state: &mut u32| log.push((event, stripe.to_string() == get_worker_suffix(), *state))
    };
    let builder = create_builder(1)
        .panic_policy(PanicPolicy::Restart)
        .on_stripe_start(create_listener("start"))
        .on_stripe_stop(create_listener("stop"));
    let executor = builder.build_with(|_| 0).unwrap();
    executor
        .execute(0, |state| {
            *state = 1;
            panic_silently("restart");
        })
        .unwrap();
    executor.execute(0, |state| *state += 5).unwrap();
    shutdown_and_verify(executor);
    assert_eq!(log.to_vec(), [("start", true, 0), ("stop", true, 1), ("start", true, 0), ("stop", true, 5)]);
}

#[test]
fn batch_end_hook_runs_after_every_batch_including_the_last_at_shutdown() {
    let flush = |(pending, flushed): &mut (u64, Vec<u64>)| flushed.push(std::mem::take(pending));
    let executor = create_builder(1).keep_states().on_batch_end(flush).build_with(|_| (0, Vec::new())).unwrap();
    let blocker = block_stripe(&executor, 0);
    let queued_count = fill_queue(|_| executor.try_execute(0, |(pending, _)| *pending += 1));
    executor.close();
    drop(blocker);
    let (pending, flushed) = shutdown_into_state(executor);
    let max_batch_size = flushed.iter().copied().max().unwrap();
    // Under a sanitizer or an emulator, one task can use a whole time slice.
    let lower_bound = if cfg!(striped_instrumented) { 1 } else { 2 };
    assert_eq!(pending, 0, "{flushed:?}");
    assert_eq!(flushed.iter().sum::<u64>(), queued_count, "{flushed:?}");
    assert!((lower_bound..=1024).contains(&max_batch_size), "{flushed:?}");
}

#[test]
fn idle_hook_prevents_parking_while_it_has_work_and_is_polled_while_parked() {
    let is_busy = Arc::new(AtomicBool::new(true));
    let (packet_sender, packet_receiver) = mpsc::channel();
    let hook_is_busy = Arc::clone(&is_busy);
    let packet_receiver = Mutex::new(packet_receiver);
    let received = Log::default();
    let hook_log = received.clone();
    let poll_packets = move |(): &mut ()| {
        for packet in packet_receiver.lock().unwrap().try_iter() {
            hook_log.push(packet);
        }
        hook_is_busy.load(SeqCst)
    };
    let executor = create_builder(1).on_idle(poll_packets).build().unwrap();
    std::thread::sleep(ms(10));
    executor.submit(0, |_| ()).unwrap().wait().unwrap();
    assert_eq!(executor.stats().total.parks, 0);

    is_busy.store(false, SeqCst);
    wait_until("the stripe has parked", || executor.stats().total.parks > 0);
    packet_sender.send(7).unwrap();
    assert_eq!(received.wait_for_entries(1), [7]);
    // A hook that always reports work does not delay the shutdown.
    is_busy.store(true, SeqCst);
    shutdown_and_verify(executor);
}

#[test]
fn hook_panic_is_reported_and_not_counted_as_a_task_panic() {
    let panics = Log::default();
    let builder = create_builder(1)
        .on_panic(panics.create_handler())
        .on_batch_end(|()| panic_silently("batch"))
        .on_stripe_stop(|_, ()| panic_silently("stop"));
    let executor = builder.build().unwrap();
    executor.execute(0, |()| ()).unwrap();
    assert_eq!(shutdown_and_verify(executor).panicked, 0);
    assert_eq!(
        Vec::from_iter(panics.to_vec().iter().map(|panic| panic.task)),
        ["the batch-end hook", "the stop listener"]
    );
}

#[test]
fn batch_end_hook_runs_after_a_panic_interrupts_the_batch() {
    let executor = create_builder(1)
        .panic_policy(PanicPolicy::Continue)
        .on_batch_end(|(pending, flushed): &mut (u8, u8)| *flushed = *pending)
        .build_with(|_| (0, 0))
        .unwrap();
    let blocker = block_stripe(&executor, 0);
    for _ in 0..3 {
        executor.execute(0, |(pending, _)| *pending += 1).unwrap();
    }
    executor.execute(0, |_| panic_silently("the last of its batch")).unwrap();
    drop(blocker);
    assert_eq!(shutdown_into_state(executor), (3, 3));
}

#[test]
fn a_panic_in_the_drop_of_a_hook_is_reported_before_shutdown_returns() {
    let panics_on_drop = PanicsOnDrop;
    let errors = Log::default();
    let hook = move |(): &mut ()| _ = std::hint::black_box(&panics_on_drop);
    shutdown_and_verify(create_builder(1).on_batch_end(hook).on_error(errors.create_handler()).build().unwrap());
    let errors = errors.to_vec();
    std::assert_matches!(&errors[..], [error] if error.to_string().contains("in drop"));
}

/// Returns an executor whose state counts the tasks of a batch, and the log of the batches' sizes.
fn build_batch_counter(builder: Builder<u64>, max_tasks: usize, max_duration: Duration) -> (Executor<u64>, Log<u64>) {
    let sizes = Log::default();
    let hook_sizes = sizes.clone();
    let record_size = move |size: &mut u64| {
        if *size > 0 {
            hook_sizes.push(std::mem::take(size));
        }
    };
    let builder = builder.on_batch_end(record_size).batch_limit(max_tasks, max_duration);
    (builder.build_with(|_| 0).unwrap(), sizes)
}

fn run_slow_task(size: &mut u64) {
    spin_micros(100);
    *size += 1;
}

#[test]
fn batch_limit_groups_slow_tasks_and_the_hook_runs_when_the_backlog_is_empty() {
    let (executor, sizes) = build_batch_counter(create_builder(1), 11, Duration::MAX);
    // The blocking task is the first of a batch.
    let blocker = block_stripe(&executor, 0);
    for _ in 0..25 {
        executor.execute(0, run_slow_task).unwrap();
    }
    drop(blocker);
    assert_eq!(sizes.wait_for_entries(3), [10, 11, 4]);
    shutdown_and_verify(executor);
}

#[test]
fn a_batch_ends_at_its_maximum_duration() {
    let (executor, sizes) = build_batch_counter(create_builder(1), 1000, Duration::from_micros(250));
    let blocker = block_stripe(&executor, 0);
    for _ in 0..30 {
        executor.execute(0, run_slow_task).unwrap();
    }
    drop(blocker);
    executor.flush().unwrap();
    let sizes = sizes.to_vec();
    assert!(sizes.iter().sum::<u64>() == 30 && sizes.iter().all(|&size| size <= 3), "{sizes:?}");
}

#[test]
fn an_abort_runs_the_hook_of_an_open_batch() {
    let (executor, sizes) = build_batch_counter(create_builder(1), 1000, Duration::MAX);
    let blocker = block_stripe(&executor, 0);
    let handle = executor.handle();
    executor.execute(0, run_slow_task).unwrap();
    executor.execute(0, move |_| handle.abort()).unwrap();
    executor.execute(0, run_slow_task).unwrap();
    drop(blocker);
    executor.wait_terminated(None).unwrap();
    assert_eq!(sizes.to_vec(), [1]);
}

#[test]
fn batch_limit_of_zero_tasks_is_invalid() {
    let error = create_builder(1).batch_limit(0, Duration::MAX).build().unwrap_err();
    assert!(error.to_string().contains("`max_tasks` of `batch_limit` is 0"), "{error}");
}

#[test]
fn try_build_with_returns_the_error_and_drops_the_other_states() {
    let tokens = TokenCounter::default();
    let state_tokens = tokens.clone();
    let make_state = move |stripe: usize| ["1", "x"][stripe].parse::<u8>().map(|_| state_tokens.create_token());
    let error = create_builder::<Token>(2).try_build_with(make_state).unwrap_err();
    assert_eq!((error.kind(), error.stripe()), (ErrorKind::HookFailed, Some(1)));
    assert_eq!(error.to_string(), "cannot build the state of stripe 1: invalid digit found in string");
    assert!(std::error::Error::source(&error).is_some_and(|source| source.is::<std::num::ParseIntError>()));
    assert_eq!(tokens.live_count(), 0);
}
