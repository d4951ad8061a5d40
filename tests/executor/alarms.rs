use std::time::Duration;

use striped_executor::{Alarm, Builder, Order, Recovery, Timing};

use crate::support::*;

/// Returns a builder with the starvation threshold `threshold`, and the logs of its alarms and recoveries.
pub fn create_monitored_builder(stripe_count: usize, threshold: Duration) -> (Builder, Log<Alarm>, Log<Recovery>) {
    let alarms = Log::default();
    let recoveries = Log::default();
    let builder = create_builder(stripe_count)
        .starvation_threshold(threshold)
        .on_starvation(alarms.create_handler())
        .on_recovery(recoveries.create_handler());
    (builder, alarms, recoveries)
}

#[test]
fn alarm_reports_stripe_closure_and_backlog_with_every_timing() {
    for (timing, order) in [
        (Timing::Every, Order::Submission),
        (Timing::Sampled(100), Order::Submission),
        (Timing::Off, Order::PerProducer),
    ] {
        let (builder, alarms, _) = create_monitored_builder(2, ms(60));
        let executor = builder.name("orders").timing(timing).order(order).build().unwrap();
        for _ in 0..3 {
            executor.execute_at(1, |()| ()).unwrap();
        }
        executor.flush().unwrap();
        assert!(executor.detect_starvation().is_empty());
        let blocker = block_stripe(&executor, 1);
        for _ in 0..5 {
            executor.execute_at(1, |()| ()).unwrap();
        }
        wait_until("`detect_starvation` reports the stall", || executor.detect_starvation().len() == 1);
        wait_until("the handler receives the alarm", || {
            alarms.to_vec().iter().any(|alarm| alarm.completed == 3 && alarm.task.is_some())
        });
        let alarm = executor.detect_starvation().pop().unwrap_or_else(|| alarms.to_vec().pop().unwrap());
        assert_eq!(alarm.stripe, 1);
        assert_eq!(alarm.cpu, executor.stats().stripes[1].cpu);
        assert_eq!(alarm.completed, 3);
        let text = alarm.to_string();
        assert!(alarm.stalled_for >= ms(60), "{text}");
        assert!(text.starts_with("orders: stripe 1"), "{text}");
        assert!(text.contains("support::block_stripe"), "{text}");
        assert!(text.ends_with("5 queued, 3 completed"), "{text}");
        drop(blocker);
        executor.flush().unwrap();
        assert!(executor.detect_starvation().is_empty());
    }
}

#[test]
fn each_stall_with_an_empty_queue_raises_one_alarm_and_one_recovery() {
    let (builder, alarms, recoveries) = create_monitored_builder(1, ms(250));
    let executor = builder.build().unwrap();
    for stall_count in 1..=3 {
        for _ in 0..100 {
            executor.execute(0, |()| ()).unwrap();
        }
        let blocker = block_stripe(&executor, 0);
        assert_eq!(alarms.wait_for_entries(stall_count)[stall_count - 1].backlog, 0);
        std::thread::sleep(ms(100));
        assert_eq!(alarms.len(), stall_count);
        assert_eq!(recoveries.len(), stall_count - 1);
        drop(blocker);
        assert!(recoveries.wait_for_entries(stall_count)[stall_count - 1].after >= ms(350));
    }
    shutdown_and_verify(executor);
    assert_eq!(alarms.len(), 3);
    assert_eq!(recoveries.len(), 3);
}

#[test]
fn reminder_interval_increases() {
    let (builder, alarms, _) = create_monitored_builder(1, ms(30));
    let alarm_times = Log::default();
    let handler_times = alarm_times.clone();
    let record_alarm = alarms.create_handler();
    let handler = move |alarm: &Alarm| {
        if alarm.task.is_some() {
            handler_times.push(std::time::Instant::now());
            record_alarm(alarm);
        }
    };
    let executor = builder.first_reminder_after(ms(40)).on_starvation(handler).build().unwrap();
    let _blocker = block_stripe(&executor, 0);
    assert_eq!(Vec::from_iter(alarms.wait_for_entries(4).iter().map(|alarm| alarm.reminder)), [0, 1, 2, 3]);
    assert!(alarm_times.to_vec()[3] - alarm_times.to_vec()[0] >= ms(40 + 80 + 160 - 40));
}

#[test]
fn idle_stripe_and_long_backlog_of_short_tasks_raise_no_alarm() {
    let (builder, alarms, _) = create_monitored_builder(2, ms(600));
    let executor = builder.timing(Timing::Off).on_idle(|()| false).build().unwrap();
    for _ in 0..700 {
        executor.execute_at(0, |()| std::thread::sleep(ms(2))).unwrap();
    }
    executor.flush().unwrap();
    // Stripe 1 has been idle since the executor started.
    executor.execute_at(1, |()| ()).unwrap();
    assert!(executor.detect_starvation().is_empty());
    shutdown_and_verify(executor);
    assert_eq!(alarms.len(), 0);
}

#[test]
fn blocked_hook_or_unordered_task_raises_an_alarm() {
    for blocks_in_hook in [true, false] {
        let (builder, alarms, _) = create_monitored_builder(1, ms(30));
        let gate = Gate::default();
        let hook_gate = gate.clone();
        let task_gate = gate.clone();
        let executor = builder.on_batch_end(move |()| hook_gate.wait()).build().unwrap();
        if blocks_in_hook {
            executor.execute(0, |()| ()).unwrap();
        } else {
            executor.execute_any(move || task_gate.wait()).unwrap();
        }
        let expected = if blocks_in_hook { "the batch-end hook" } else { "blocked_hook_or_unordered_task" };
        wait_until("an alarm names the blocked hook or task", || {
            alarms.to_vec().iter().any(|alarm| alarm.task.is_some_and(|task| task.contains(expected)))
        });
        gate.open();
    }
}
