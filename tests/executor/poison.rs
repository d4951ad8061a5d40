use std::sync::{Arc, OnceLock};
use std::thread;

use striped_executor::{Alarm, At, Builder, Cause, Error, ErrorKind, Executor, Handle, Order, PanicPolicy, Timing};

use crate::support::*;

/// The stripe state. Its invariant is that the balances sum to 100.
#[derive(Clone, Debug, PartialEq)]
struct Bank {
    balances: [i64; 2],
    /// The numbers of the audit tasks that have run, in order.
    audits: Vec<u64>,
}

impl Bank {
    fn new(balances: [i64; 2]) -> Self {
        Self { balances, audits: Vec::new() }
    }
}

fn build_bank(builder: Builder<Bank>) -> Executor<Bank> {
    builder.name("bank").on_starvation(|_| ()).on_recovery(|_| ()).build_with(|_| Bank::new([100, 0])).unwrap()
}

fn debit_then_panic(bank: &mut Bank) {
    bank.balances[0] -= 30;
    panic_silently("no credit");
}

/// Whether the task behind a poison error is still in the queue.
#[derive(Clone, Copy, PartialEq)]
enum Submission {
    Queued,
    Rejected,
}

fn undo_debit(bank: &mut Bank) {
    bank.balances[0] += 30;
}

/// Returns a task that checks the invariant and records `number`.
fn create_audit_task(number: u64) -> impl FnOnce(&mut Bank) + Send {
    move |bank| {
        assert_eq!(bank.balances[0] + bank.balances[1], 100);
        bank.audits.push(number);
    }
}

/// Asserts that `error` reports the poisoning of stripe 0 by `debit_then_panic`.
#[track_caller]
fn assert_poisoned(error: impl Into<Error>, expected: Submission) {
    let is_task_queued = expected == Submission::Queued;
    let error = error.into();
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Poisoned, "{text}");
    assert_eq!(error.stripe(), Some(0), "{text}");
    assert_eq!(error.is_task_queued(), is_task_queued, "{text}");
    assert!(text.starts_with("bank: stripe 0 is poisoned"), "{text}");
    assert!(text.contains("debit_then_panic` (no credit)"), "{text}");
    assert_eq!(text.contains("don't send it again"), is_task_queued, "{text}");
}

#[test]
fn no_task_or_hook_sees_a_partial_update_and_the_queue_resumes_in_order_after_recovery() {
    for (timing, order) in [(Timing::Every, Order::Submission), (Timing::Off, Order::PerProducer)] {
        let observed_balances = Log::default();
        let batch_end_log = observed_balances.clone();
        let idle_log = observed_balances.clone();
        let builder = create_builder(2).timing(timing).order(order).lane_bytes(8192);
        let builder = builder.on_batch_end(move |bank: &mut Bank| batch_end_log.push(bank.balances[0]));
        let idle_hook = move |bank: &mut Bank| {
            let is_inconsistent = bank.balances[0] != 100;
            if is_inconsistent {
                idle_log.push(bank.balances[0]);
            }
            is_inconsistent
        };
        let executor = build_bank(builder.on_idle(idle_hook));
        let blocker = block_stripe(&executor, 0);
        let panicked_reply = executor.submit(At(0), debit_then_panic).unwrap();
        // These tasks span several blocks of the lane.
        for number in 0..150 {
            executor.execute_at(0, create_audit_task(number)).unwrap();
        }
        let mut queued_reply = executor.submit(At(0), |bank| bank.clone()).unwrap();
        drop(blocker);

        let error = panicked_reply.wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Panicked, "{error}");
        assert!(error.to_string().contains("no credit"), "{error}");
        assert_poisoned(executor.execute_at(0, create_audit_task(999)).unwrap_err(), Submission::Rejected);
        assert_poisoned(
            executor.urgent().producer().execute_at(0, create_audit_task(999)).unwrap_err(),
            Submission::Rejected,
        );
        assert_poisoned(queued_reply.wait_timeout(TEST_TIMEOUT).unwrap_err(), Submission::Queued);
        assert_poisoned(executor.flush().unwrap_err(), Submission::Queued);
        let stats = executor.stats().stripes.remove(0);
        assert_eq!(stats.queued, 151);
        assert!(stats.poisoned.is_some());
        executor.submit(At(1), create_audit_task(0)).unwrap().wait().unwrap();

        let audit_count = executor.recover(0, |bank| {
            undo_debit(bank);
            bank.audits.len()
        });
        assert_eq!(audit_count.unwrap(), 0);
        assert_eq!(queued_reply.wait().unwrap(), Bank { balances: [100, 0], audits: Vec::from_iter(0..150) });
        executor.execute_at(0, create_audit_task(150)).unwrap();
        assert_eq!(executor.recover(0, undo_debit).unwrap_err().kind(), ErrorKind::Invalid);
        let report = shutdown_and_verify(executor);
        assert_eq!(report.panicked, 1);
        assert_eq!(report.cancelled, 0);
        assert_eq!(report.poisoned.len(), 0);
        assert!(observed_balances.to_vec().iter().all(|&balance| balance == 100));
    }
}

#[test]
fn every_kind_of_blocked_waiter_receives_the_poison_error() {
    let executor = build_bank(create_builder(1).lane_bytes(MIN_LANE_BYTES));
    let blocker = block_stripe(&executor, 0);
    let handle = executor.handle();
    executor.execute(0, debit_then_panic).unwrap();
    let [blocking_reply, awaited_reply] = [(); 2].map(|()| executor.submit(0, create_audit_task(0)).unwrap());
    let [mut blocking_producer, mut async_producer] = [(); 2].map(|()| executor.producer());
    for producer in [&mut blocking_producer, &mut async_producer] {
        fill_queue(|_| producer.try_execute(0, create_audit_task(0)));
    }
    let create_runtime = || tokio::runtime::Builder::new_current_thread().build().unwrap();
    let waiters = [
        (thread::spawn(move || blocking_reply.wait().unwrap_err()), Submission::Queued),
        (thread::spawn(move || create_runtime().block_on(awaited_reply).unwrap_err()), Submission::Queued),
        (thread::spawn(move || handle.flush().unwrap_err()), Submission::Queued),
        (
            thread::spawn(move || blocking_producer.execute(0, create_audit_task(0)).unwrap_err().into()),
            Submission::Rejected,
        ),
        (
            thread::spawn(move || {
                let future = async_producer.execute_async(0, create_audit_task(0));
                create_runtime().block_on(future).unwrap_err().into()
            }),
            Submission::Rejected,
        ),
    ];
    thread::sleep(ms(50));
    drop(blocker);
    for (waiter, expected) in waiters {
        assert_poisoned(waiter.join().unwrap(), expected);
    }
    executor.recover(0, undo_debit).unwrap();
    assert_eq!(shutdown_and_verify(executor).panicked, 1);
}

#[test]
fn poisoned_stripe_raises_an_alarm_immediately_parks_and_still_runs_unordered_tasks() {
    let alarms = Log::<Alarm>::default();
    let recoveries = Log::default();
    let builder = create_builder(1).starvation_threshold(TEST_TIMEOUT * 10).on_starvation(alarms.create_handler());
    let executor = builder.on_recovery(recoveries.create_handler()).build_with(|_| Bank::new([100, 0])).unwrap();
    let blocker = block_stripe(&executor, 0);
    executor.execute(0, debit_then_panic).unwrap();
    executor.execute(0, create_audit_task(0)).unwrap();
    executor.urgent().execute(0, |_| ()).unwrap();
    let park_count = executor.stats().total.parks;
    drop(blocker);
    let alarm = alarms.wait_for_entries(1).remove(0);
    std::assert_matches!(&alarm.cause, Cause::Poisoned { message, .. } if message == "no credit");
    assert_eq!(executor.detect_starvation()[0].cause, alarm.cause);
    wait_until("the stripe has parked", || executor.stats().total.parks > park_count);
    let log = Log::default();
    executor.execute_any(log.create_unordered_task(())).unwrap();
    log.wait_for_entries(1);
    assert_eq!(recoveries.len(), 0);
    executor.recover(0, undo_debit).unwrap();
    recoveries.wait_for_entries(1);
    shutdown_and_verify(executor);
    assert_eq!(alarms.len(), 1);
    assert_eq!(recoveries.len(), 1);
}

#[test]
fn recovery_from_on_panic_fails_no_waiter() {
    let handle_slot = Arc::new(OnceLock::<Handle<Bank>>::new());
    let handler_slot = Arc::clone(&handle_slot);
    let recovery_results = Log::default();
    let handler_log = recovery_results.clone();
    let executor = build_bank(
        create_builder(1)
            .on_panic(move |panic| handler_log.push(handler_slot.get().unwrap().recover(panic.stripe, undo_debit))),
    );
    handle_slot.set(executor.handle()).unwrap();
    let blocker = block_stripe(&executor, 0);
    for number in 0..20 {
        executor.execute(0, debit_then_panic).unwrap();
        executor.execute(0, create_audit_task(number)).unwrap();
    }
    let last_reply = executor.submit(0, |bank| bank.audits.clone()).unwrap();
    // Recovery continues during the shutdown.
    executor.close();
    drop(blocker);
    assert_eq!(last_reply.wait().unwrap(), Vec::from_iter(0..20));
    assert_eq!(shutdown_and_verify(executor).cancelled, 0);
    assert_eq!(recovery_results.to_vec(), vec![Ok(()); 20]);
    // The handler has been freed, although it held a handle.
    assert_eq!(Arc::strong_count(&handle_slot), 1);
}

#[test]
fn panicking_hook_poisons_the_stripe_and_a_panicking_recovery_leaves_it_poisoned() {
    let executor = build_bank(create_builder(1).on_batch_end(|bank: &mut Bank| {
        if bank.audits.pop().is_some() {
            debit_then_panic(bank);
        }
    }));
    executor.execute(0, create_audit_task(0)).unwrap();
    wait_until("the stripe is poisoned", || executor.stats().stripes[0].poisoned.is_some());
    let error = executor.flush().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Poisoned);
    assert!(!error.is_task_queued());
    assert_eq!(executor.recover(0, |_| panic_silently("in recover")).unwrap_err().kind(), ErrorKind::Panicked);
    assert_eq!(executor.execute(0, |_| ()).unwrap_err().kind(), ErrorKind::Poisoned);
    assert_eq!(executor.recover(1, undo_debit).unwrap_err().kind(), ErrorKind::Invalid);
    executor.recover(0, |bank| *bank = Bank::new([60, 40])).unwrap();
    assert_eq!(shutdown_into_state(executor).balances, [60, 40]);
}

#[test]
fn shutdown_and_drop_cancel_queued_tasks_and_report_the_cause() {
    for uses_drop in [false, true] {
        let errors = Log::<Error>::default();
        let stops = Log::default();
        let listener_log = stops.clone();
        let executor = build_bank(
            create_builder(1).on_error(errors.create_handler()).on_stripe_stop(move |_, _| listener_log.push(())),
        );
        let handle = executor.handle();
        let blocker = block_stripe(&executor, 0);
        executor.execute(0, debit_then_panic).unwrap();
        for number in 0..4 {
            executor.execute(0, create_audit_task(number)).unwrap();
        }
        let reply = executor.submit(0, create_audit_task(4)).unwrap();
        drop(blocker);
        if uses_drop {
            drop(executor);
        } else {
            let (report, states) = executor.shutdown_with_states();
            assert!(report.to_string().contains("(no credit)"), "{report}");
            assert_eq!(report.poisoned.len(), 1, "{report}");
            assert_eq!(verify_report(report).cancelled, 5);
            assert_eq!(states, vec![None]);
        }
        let reply_error = reply.wait().unwrap_err();
        let reported_error = errors.wait_for_entries(1).remove(0).to_string();
        assert_eq!(reply_error.kind(), ErrorKind::Cancelled, "{reply_error}");
        assert!(reply_error.to_string().contains("no credit"), "{reply_error}");
        assert!(reported_error.contains("no credit"), "{reported_error}");
        assert!(reported_error.contains("5 queued tasks"), "{reported_error}");
        assert_eq!(stops.len(), 0);
        assert_eq!(handle.recover(0, undo_debit).unwrap_err().kind(), ErrorKind::Closed);
    }
}

#[test]
fn submits_that_race_with_panics_and_recovery_are_rejected_or_run_once_in_order() {
    let executor = build_bank(create_builder(1).lane_bytes(4096));
    let next_number = std::sync::Mutex::new(0);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while let mut next_number = next_number.lock().unwrap()
                    && *next_number < 5000
                {
                    if executor.execute(0, create_audit_task(*next_number)).is_ok() {
                        *next_number += 1;
                    }
                }
            });
        }
        while *next_number.lock().unwrap() < 5000 {
            executor.urgent().submit(0, debit_then_panic).unwrap().wait().unwrap_err();
            executor.recover(0, undo_debit).unwrap();
        }
    });
    assert_eq!(shutdown_into_state(executor).audits, Vec::from_iter(0..5000));
}

#[test]
fn zero_sized_state_and_continue_policy_are_not_poisoned() {
    let stateless = create_builder(1).build().unwrap();
    let continuing = build_bank(create_builder(1).panic_policy(PanicPolicy::Continue));
    stateless.execute(0, |()| panic_silently("injected panic")).unwrap();
    stateless.submit(0, |()| ()).unwrap().wait().unwrap();
    continuing.execute(0, debit_then_panic).unwrap();
    assert_eq!(continuing.submit(0, |bank| bank.balances).unwrap().wait().unwrap(), [70, 0]);
}

#[test]
fn panicking_waker_does_not_poison_the_stripe() {
    struct PanickingWaker;
    impl std::task::Wake for PanickingWaker {
        fn wake(self: Arc<Self>) {
            panic_silently("in a waker");
        }
    }
    let executor = build_bank(create_builder(1));
    let blocker = block_stripe(&executor, 0);
    let mut reply = executor.submit(0, create_audit_task(0)).unwrap();
    let waker = Arc::new(PanickingWaker).into();
    assert!(std::pin::Pin::new(&mut reply).poll(&mut std::task::Context::from_waker(&waker)).is_pending());
    drop(blocker);
    executor.flush().unwrap();
    assert_eq!(reply.wait(), Ok(()));
    assert_eq!(shutdown_and_verify(executor).panicked, 0);
}
