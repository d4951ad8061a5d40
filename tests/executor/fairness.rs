//! Starvation freedom on real threads. `src/stripe/tests.rs` checks the time bounds with a manual clock.

use striped_executor::{Order, Timing};

use crate::support::*;

#[test]
fn unordered_task_and_batch_end_hook_run_after_each_slow_keyed_task() {
    for (timing, order) in [(Timing::Every, Order::Submission), (Timing::Off, Order::PerProducer)] {
        let log = Log::default();
        let hook_log = log.clone();
        let executor = create_builder(1)
            .timing(timing)
            .order(order)
            .on_batch_end(move |()| hook_log.push("hook"))
            .build()
            .unwrap();
        let blocker = block_stripe(&executor, 0);
        for log_task in (0..40).map(|_| log.create_task("keyed")) {
            executor
                .execute(0, |state| {
                    std::thread::sleep(ms(1));
                    log_task(state);
                })
                .unwrap();
        }
        for _ in 0..20 {
            executor.execute_any(log.create_unordered_task("any")).unwrap();
        }
        std::thread::sleep(ms(1));
        drop(blocker);
        assert_eq!(log.wait_for_entries(60), ["hook", "any", "keyed"].repeat(20), "{timing:?}");
    }
}

#[test]
fn batch_can_wait_for_its_own_task_on_a_stripe_that_is_never_idle() {
    let (builder, alarms, _) = crate::alarms::create_monitored_builder(1, ms(800));
    let executor = builder.on_idle(|()| true).build().unwrap();
    let log = Log::default();
    executor.batch(|batch| {
        batch.execute(0, log.create_task(1)).unwrap();
        log.wait_for_entries(1);
    });
    shutdown_and_verify(executor);
    assert_eq!(alarms.len(), 0);
}
