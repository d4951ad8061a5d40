use crate::support::*;

#[test]
fn helpers_start_under_backlog_up_to_the_maximum_and_retire_to_the_minimum() {
    let started_threads = Log::default();
    let worker_names = Log::default();
    let hook_log = started_threads.clone();
    let builder = create_builder(1).reserve_for_keyed([0]).helpers(1..=3).helper_keep_alive(ms(30));
    let executor = builder.on_thread_start(move || hook_log.push(get_worker_suffix())).build().unwrap();
    assert_eq!(executor.stats().helpers, 1);
    assert_eq!(started_threads.len(), 2);
    for round in 1..=2 {
        let gate = Gate::default();
        for _ in 0..6 {
            let gate = gate.clone();
            let worker_names = worker_names.clone();
            executor
                .execute_any(move || {
                    worker_names.push(get_worker_suffix());
                    gate.wait();
                })
                .unwrap();
        }
        let mut running_helpers = worker_names.wait_for_entries(round * 6 - 3).split_off(round * 6 - 6);
        running_helpers.sort();
        assert_eq!(running_helpers, ["h0", "h1", "h2"]);
        let stats = executor.stats();
        assert_eq!(stats.helpers, 3);
        assert_eq!(stats.total.active, 3);
        assert_eq!(stats.total.queued, 3);
        gate.open();
        executor.flush().unwrap();
        wait_until("two helpers have exited", || executor.stats().helpers == 1);
    }
    assert_eq!(shutdown_and_verify(executor).completed, 12);
}

#[test]
fn first_helper_starts_even_during_shutdown() {
    let executor = create_builder(1).reserve_for_keyed([0]).helpers(0..=2).unordered_capacity(4).build().unwrap();
    let log = Log::default();
    assert_eq!(executor.stats().helpers, 0);
    for number in 0..4 {
        executor.execute_any(log.create_unordered_task(number)).unwrap();
    }
    assert_eq!(shutdown_and_verify(executor).completed, 4);
    assert_eq!(log.len(), 4);
}

#[test]
fn helpers_drain_a_full_queue_while_the_stripe_is_blocked() {
    let executor = create_builder(1).stealing(false).helpers(0..=1).unordered_capacity(4).build().unwrap();
    let blocker = block_stripe(&executor, 0);
    let log = Log::default();
    for number in 0..100 {
        executor.execute_any(log.create_unordered_task(number)).unwrap();
    }
    log.wait_for_entries(100);
    drop(blocker);
    shutdown_and_verify(executor);
}

#[test]
fn a_handler_can_wait_for_work_that_needs_a_new_helper() {
    let executor_slot = std::sync::Arc::new(std::sync::Mutex::new(None::<striped_executor::Executor>));
    let log = Log::default();
    let handler_slot = executor_slot.clone();
    let handler_log = log.clone();
    let gate = Gate::default();
    let handler_gate = gate.clone();
    let on_alarm = move |_: &_| {
        let Some(executor) = handler_slot.lock().unwrap().take() else { return };
        handler_gate.open();
        executor.execute_any(|| ()).unwrap();
        handler_log.push(shutdown_and_verify(executor).completed);
    };
    let builder =
        create_builder(1).reserve_for_keyed([0]).helpers(0..=1).starvation_threshold(ms(20)).on_starvation(on_alarm);
    executor_slot.lock().unwrap().insert(builder.build().unwrap()).execute(0, move |()| gate.wait()).unwrap();
    assert_eq!(log.wait_for_entries(1), [2]);
}

#[test]
fn blocked_helper_is_named_by_its_alarm_and_by_a_shutdown_timeout() {
    let (builder, alarms, recoveries) = crate::alarms::create_monitored_builder(1, ms(50));
    let gate = Gate::default();
    let executor = builder.name("orders").reserve_for_keyed([0]).helpers(1..=1).build().unwrap();
    let task_gate = gate.clone();
    executor.execute_any(move || task_gate.wait()).unwrap();
    wait_until("an alarm names the task", || alarms.to_vec().iter().any(|alarm| alarm.task.is_some()));
    let alarm = alarms.to_vec().pop().unwrap();
    assert_eq!(alarm.stripe, 1, "{alarm}");
    assert_eq!(alarm.helper, Some(0), "{alarm}");
    assert!(alarm.to_string().starts_with("orders: helper 0 "), "{alarm}");
    assert_eq!(executor.detect_starvation()[0].helper, Some(0));
    let error = executor.shutdown_timeout(ms(20)).unwrap_err();
    assert_eq!(error.stripe(), Some(1), "{error}");
    assert!(error.to_string().ends_with("still busy: helper 0"), "{error}");
    gate.open();
    assert!(recoveries.wait_for_entries(1)[0].to_string().starts_with("orders: helper 0 has recovered"));
}
