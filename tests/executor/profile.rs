//! Profiles: run time by task kind, hot keys, and busy time by stripe.

use striped_executor::{Ahead, At, Context, Keyed, Order, Profile, Simulation, Timing, label};

use crate::support::*;

/// Returns the number of runs of the task kinds whose names contain `name`.
fn count_runs(profile: &Profile, name: &str) -> u64 {
    profile.tasks.iter().filter(|kind| kind.name.contains(name)).map(|kind| kind.run.len()).sum()
}

#[test]
fn task_kinds_are_distinguished_by_line_or_label_and_complete_after_a_flush() {
    let executor = create_builder(2).on_batch_end(|()| ()).build().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let first_line = line!() + 2;
    for key in 0..1000 {
        executor.execute(key, |()| ()).unwrap();
        drop(executor.submit(key, |()| ()).unwrap()); // The reply is not needed.
        executor.execute_any(|| ()).unwrap();
        executor.execute(key, move |()| label(if key < 10 { "cancel" } else { "transfer" })).unwrap();
        runtime.block_on(executor.execute_async(key, |()| ())).unwrap();
        runtime.block_on(executor.submit_async(key, |()| ())).unwrap();
    }
    executor
        .execute(At(1), |()| {
            label("slow");
            std::thread::sleep(ms(20));
        })
        .unwrap();
    executor.flush().unwrap();
    let profile = executor.profile();
    for line in [0, 1, 2, 4, 5].map(|offset| first_line + offset) {
        assert_eq!(count_runs(&profile, &format!("after_a_flush ({}:{line})", file!())), 1000, "{profile}");
    }
    assert_eq!([count_runs(&profile, "cancel"), count_runs(&profile, "transfer")], [10, 990]);
    let slow_kind = profile.tasks.iter().find(|kind| kind.name == "slow").unwrap();
    assert!(slow_kind.run.max() > 18_000_000, "{profile}");
    assert!(profile.busy[1] > ms(18), "{profile}");
    assert!(profile.busy_shares()[1] > 0.0, "{profile}");
    assert!(count_runs(&profile, "batch-end hook") > 0);
    assert_eq!(count_runs(&executor.profile(), "transfer"), 990, "`profile` must not reset counts");
}

#[test]
fn timers_and_sources_appear_in_the_profile() {
    struct TestState {
        context: Context<TestState>,
        has_input: bool,
    }
    let executor = create_builder(1).build_with_context(|context| TestState { context, has_input: true }).unwrap();
    let line = line!() + 2;
    let register = |state: &mut TestState| {
        state.context.after(ms(1), |_| ());
        state.context.poll(|state| {
            label("feed");
            std::mem::take(&mut state.has_input)
        });
    };
    executor.execute(0, register).unwrap();
    wait_until("the timer and the source are in the profile", || {
        [&format!(":{line})"), "feed"].iter().all(|name| count_runs(&executor.profile(), name) > 0)
    });
}

#[test]
fn panicking_timer_is_timed_and_a_hook_can_set_a_label() {
    let executor = create_builder(1).on_batch_end(|()| label("commit")).build().unwrap();
    executor
        .execute_after(0, ms(1), |()| {
            label("panicking timer");
            spin_micros(2000);
            panic_silently("in a timer");
        })
        .unwrap();
    wait_until("the timer has panicked", || executor.stats().total.panicked == 1);
    let profile = executor.profile();
    let latency = executor.latency();
    assert_eq!(count_runs(&profile, "panicking timer"), 1, "{profile}");
    assert!(count_runs(&profile, "commit") > 0, "{profile}");
    assert_eq!(latency.lateness.len(), 1, "{latency}");
    assert!(latency.run.max() >= 1_900_000, "{latency}");
}

#[test]
fn run_time_beyond_the_histogram_range_counts_fully_as_busy_time() {
    let simulation = Simulation::new();
    let [executor, idle] = [(); 2].map(|()| create_builder(1).simulated(&simulation).build().unwrap());
    let idle_handle = idle.handle();
    executor.execute(0, move |()| _ = idle_handle.wait_terminated(Some(ms(30_000)))).unwrap();
    simulation.run_until_idle();
    assert!(executor.profile().busy[0] > ms(29_000));
}

#[test]
fn tasks_are_all_counted_when_labels_exceed_the_table_capacity() {
    let executor = create_builder(1).build().unwrap();
    let names = Vec::from_iter((0..200).map(|number| &*format!("kind {number}").leak()));
    for &name in names.iter() {
        executor.execute(0, move |()| label(name)).unwrap();
    }
    executor.flush().unwrap();
    assert_eq!(count_runs(&executor.profile(), "kind"), 200);
}

#[test]
fn hot_keys_are_ranked_and_formatted_for_every_submit_method() {
    let executor = create_builder(2).build_with(|_| Keyed::<String, u64>::new()).unwrap();
    let mut producer = executor.producer();
    for round in 0..20_000_u64 {
        for _ in 0..4 {
            producer.update_str("XBT/CHF", |count| *count += 1).unwrap();
            executor.execute(Ahead("XBT/CHF".to_owned()), |_| ()).unwrap();
        }
        for _ in 0..3 {
            producer.execute(-42, |_| ()).unwrap();
        }
        producer.execute_with_bytes(("venue", 7), &[], |_, _| ()).unwrap();
        producer.execute(round, |_| ()).unwrap();
        for _ in 0..8 {
            producer.execute(At(0), |_| ()).unwrap();
        }
    }
    let hot_keys = executor.profile().hot_keys;
    assert_eq!(
        Vec::from_iter(hot_keys.iter().take(3).map(|entry| entry.key.as_str())),
        ["XBT/CHF", "-42", "(venue, 7)"]
    );
    assert_eq!(hot_keys[0].stripe, executor.stripe_of("XBT/CHF"), "{hot_keys:?}");
    assert!(hot_keys[0].count.abs_diff(160_000) < 50_000, "{hot_keys:?}");
}

#[test]
fn threads_that_submit_once_do_not_inflate_a_key_count() {
    let executor = create_builder(1).build().unwrap();
    for _ in 0..50 {
        std::thread::scope(|scope| _ = scope.spawn(|| executor.execute("login", |()| ()).unwrap()));
    }
    assert_eq!(executor.profile().hot_keys[0].count, 50);
    for key in 0..1000 {
        executor.execute(key, |()| ()).unwrap();
    }
    let hot_keys = executor.profile().hot_keys;
    assert_eq!(
        Vec::from_iter(hot_keys.iter().map(|entry| &entry.key[..])),
        ["login"].repeat(hot_keys.len()),
        "a key that was submitted once must not be reported as hot"
    );
}

#[test]
fn profile_is_empty_with_timing_off() {
    let executor = create_builder(1).timing(Timing::Off).build().unwrap();
    for _ in 0..1000 {
        executor.execute(7, |()| label("any")).unwrap();
    }
    executor.flush().unwrap();
    let profile = executor.profile();
    assert!(profile.tasks.is_empty());
    assert!(profile.hot_keys.is_empty());
    assert_eq!(profile.busy_shares(), [0.0]);
}

#[test]
fn a_lean_submit_hashes_no_key_for_the_profile() {
    struct Unhashable;
    impl std::hash::Hash for Unhashable {
        fn hash<H>(&self, _: &mut H) {
            panic!("the key must not be hashed when there is one stripe");
        }
    }
    let executor = IdleMode::Park.create_builder(1).timing(Timing::Off).order(Order::PerProducer).build().unwrap();
    for _ in 0..200 {
        executor.submit(Unhashable, |()| ()).unwrap().wait().unwrap();
    }
    assert_eq!(shutdown_and_verify(executor).completed, 200);
}

#[cfg(feature = "serde")]
#[test]
fn reports_serialize() {
    let executor = create_builder(1).build().unwrap();
    executor.execute(0, |()| label("only")).unwrap();
    executor.flush().unwrap();
    let reports = serde_json::json!([executor.stats(), executor.latency(), executor.profile(), executor.shutdown()]);
    let counts = [
        &reports[0]["total"]["completed"],
        &reports[1]["run"]["count"],
        &reports[2]["tasks"][0]["run"]["count"],
        &reports[3]["accepted"],
    ];
    assert_eq!(counts, [1; 4]);
    assert_eq!(serde_json::json!(Keyed::from([("XBT", 3)])).to_string(), r#"{"XBT":3}"#);
}

#[cfg(feature = "recorder")]
mod recorder {
    use std::path::Path;
    use std::sync::mpsc;

    use striped_executor::{ErrorKind, Explanation, Traces};

    use super::*;

    fn trace_contains(path: &Path, text: &str) -> bool {
        String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains(text)
    }

    #[test]
    fn slow_hook_is_reported_as_the_cause_in_slowest_tasks_and_in_the_trace() {
        let directory = tempfile::tempdir().unwrap();
        let (entered_sender, entered_receiver) = mpsc::channel();
        let hook = move |is_due: &mut bool| {
            if std::mem::take(is_due) {
                entered_sender.send(()).unwrap();
                std::thread::sleep(ms(300));
            }
        };
        let builder = create_builder(1).name("a/b").slowest_tasks(4).on_batch_end(hook);
        let executor =
            builder.flight_recorder(directory.path(), TEST_TIMEOUT, Traces::Latest(2)).build_with(|_| false).unwrap();
        executor.execute(0, |is_due| *is_due = true).unwrap();
        entered_receiver.recv().unwrap();
        executor.execute(0, |_| label("delayed task")).unwrap();
        executor.flush().unwrap();
        let get_explanation =
            |_| executor.slowest_tasks().into_iter().find(|task| task.task == "delayed task").unwrap().explanation;
        assert_eq!([1, 2].map(get_explanation), [Explanation::BehindHook("the batch-end hook"); 2]);
        executor.freeze_recorder();
        wait_until("the trace names the hook", || {
            trace_contains(&directory.path().join("a_b-0.pftrace"), "behind `the batch-end hook`")
        });
    }

    #[test]
    fn trace_identifies_the_blocking_closure_by_its_line() {
        let directory = tempfile::tempdir().unwrap();
        let (release_sender, release_receiver) = mpsc::channel::<()>();
        let executor = create_builder(1)
            .name("s")
            .flight_recorder(directory.path(), TEST_TIMEOUT, Traces::Latest(1))
            .build()
            .unwrap();
        let slow_task = move |(): &mut ()| _ = release_receiver.recv();
        let line = line!() + 1;
        executor.execute(0, slow_task).unwrap();
        wait_until("the slow task has started", || executor.stats().stripes[0].active);
        executor.execute(0, |()| ()).unwrap();
        std::thread::sleep(ms(300));
        drop(release_sender);
        executor.flush().unwrap();
        executor.freeze_recorder();
        wait_until("the trace names the line", || {
            trace_contains(&directory.path().join("s-0.pftrace"), &format!(":{line})`"))
        });
    }

    #[test]
    fn alarm_writes_a_trace_with_the_blocked_task_and_the_trace_count_is_bounded() {
        let directory = tempfile::tempdir().unwrap();
        let builder =
            create_builder(1).name("s").starvation_threshold(ms(20)).on_starvation(|_| ()).on_recovery(|_| ());
        let executor = builder.flight_recorder(directory.path(), TEST_TIMEOUT, Traces::Latest(1)).build().unwrap();
        for name in ["first", "second"] {
            let (_release_sender, release_receiver) = mpsc::channel::<()>();
            executor
                .execute(0, move |()| {
                    label(name);
                    _ = release_receiver.recv();
                })
                .unwrap();
            wait_until("the trace names the task", || {
                if name == "second" {
                    executor.freeze_recorder();
                }
                trace_contains(&directory.path().join("s-0.pftrace"), name)
            });
        }
        shutdown_and_verify(executor);
        assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn blocked_hook_counts_as_busy_time_and_appears_in_the_alarm_trace() {
        let directory = tempfile::tempdir().unwrap();
        let (release_sender, release_receiver) = mpsc::channel::<()>();
        let release_receiver = std::sync::Mutex::new(release_receiver);
        let builder =
            create_builder(1).name("s").starvation_threshold(ms(200)).on_starvation(|_| ()).on_recovery(|_| ());
        let builder = builder.on_batch_end(move |()| _ = release_receiver.lock().unwrap().recv());
        let executor = builder.flight_recorder(directory.path(), TEST_TIMEOUT, Traces::Latest(1)).build().unwrap();
        let _release_sender = release_sender;
        executor.execute(0, |()| ()).unwrap();
        wait_until("the trace names the hook", || {
            trace_contains(&directory.path().join("s-0.pftrace"), "the batch-end hook")
        });
        wait_until("the busy time exceeds 100 ms", || executor.profile().busy[0] > ms(100));
    }

    #[test]
    fn a_spike_freezes_the_recording_before_later_tasks_overwrite_it() {
        let directory = tempfile::tempdir().unwrap();
        let create_recording_builder =
            || create_builder(1).name("s").flight_recorder(directory.path(), ms(300), Traces::Worst);
        assert_eq!(create_recording_builder().timing(Timing::Off).build().unwrap_err().kind(), ErrorKind::Invalid);
        let executor = create_recording_builder().build().unwrap();
        executor
            .submit(0, |()| {
                label("spike");
                std::thread::sleep(ms(1000));
            })
            .unwrap()
            .wait()
            .unwrap();
        for key in 0..40_000 {
            executor.execute(key, |()| ()).unwrap();
        }
        shutdown_and_verify(executor);
        assert!(trace_contains(&directory.path().join("s-worst.pftrace"), "spike"));
    }
}
