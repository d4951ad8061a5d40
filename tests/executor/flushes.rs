//! The scope of a flush, and its error cases.

use std::sync::{Arc, OnceLock};

use striped_executor::{
    At, Builder, ErrorKind, Executor, Handle, PanicPolicy, Simulation, TaskStatus, WhenUnorderedFull,
};

use crate::support::*;

/// Returns a builder whose batch-end hook appends the pending rows to `committed`, and panics if a row is 0.
fn create_committing_builder(committed: &Log<u32>) -> Builder<Vec<u32>> {
    let committed = committed.clone();
    let commit = move |rows: &mut Vec<u32>| {
        for row in std::mem::take(rows) {
            if row == 0 {
                panic_silently("the commit failed");
            }
            std::thread::sleep(ms(5));
            committed.push(row);
        }
    };
    create_builder(1).on_starvation(|_| ()).on_error(|_| ()).on_batch_end(commit)
}

fn write_row(handle: &Handle<Vec<u32>>, row: u32) {
    handle.execute(0, move |rows| rows.push(row)).unwrap();
}

#[test]
fn every_kind_of_flush_waits_for_the_batch_end_hook() {
    let committed = Log::default();
    let executor = create_committing_builder(&committed).build_with(|_| Vec::new()).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for row in 1..=8 {
        match row % 3 {
            0 => write_row(&executor, row),
            1 => write_row(executor.urgent(), row),
            _ => executor.producer().execute(0, move |rows| rows.push(row)).unwrap(),
        }
        let flush_result = match row % 4 {
            0 => executor.flush(),
            1 => executor.flush_timeout(TEST_TIMEOUT),
            2 => executor.flush_stripes([0], None),
            _ => runtime.block_on(executor.flush_async()),
        };
        assert_eq!(flush_result, Ok(()));
        assert_eq!(committed.len(), row as usize);
    }
}

#[test]
fn flush_reports_a_hook_panic_under_every_policy_even_if_it_starts_after_the_panic() {
    let cases = [
        (PanicPolicy::Poison, ErrorKind::Poisoned),
        (PanicPolicy::Continue, ErrorKind::Panicked),
        (PanicPolicy::Restart, ErrorKind::Panicked),
        (PanicPolicy::Stop, ErrorKind::Stopped),
    ];
    for (policy, expected_kind) in cases {
        for begins_after_failure in [false, true] {
            let executor =
                create_committing_builder(&Log::default()).panic_policy(policy).build_with(|_| Vec::new()).unwrap();
            write_row(&executor, 0);
            if begins_after_failure {
                wait_until("the hook has panicked", || executor.stats().stripes[0].other_panics == 1);
            }
            // The second flush shows that a retry doesn't hide the failure.
            for _ in 0..2 {
                let error = executor.flush().unwrap_err();
                assert_eq!(error.kind(), expected_kind, "{policy:?}: {error}");
                assert_eq!(error.stripe(), Some(0), "{policy:?}: {error}");
                assert!(error.to_string().contains("the commit failed"), "{error}");
            }
            match policy {
                PanicPolicy::Stop => continue,
                PanicPolicy::Poison => executor.recover(0, |_| ()).unwrap(),
                _ => write_row(&executor, 1),
            }
            assert_eq!(executor.flush(), Ok(()), "{policy:?}");
        }
    }
}

#[test]
fn hook_panic_is_reported_once_even_if_a_later_hook_succeeds_or_on_panic_recovers_the_stripe() {
    for policy in [PanicPolicy::Continue, PanicPolicy::Poison] {
        let simulation = Simulation::new();
        let handle_slot = Arc::new(OnceLock::<Handle<Vec<u32>>>::new());
        let handler_slot = Arc::clone(&handle_slot);
        let builder = create_committing_builder(&Log::default()).simulated(&simulation).panic_policy(policy);
        let builder = builder.on_panic(move |_| _ = handler_slot.get().unwrap().recover(0, |_| ()));
        let executor = builder.build_with(|_| Vec::new()).unwrap();
        handle_slot.set(executor.handle()).unwrap();
        for row in [0, 1] {
            write_row(&executor, row);
            simulation.run_until_idle();
        }
        assert_eq!(executor.flush().unwrap_err().kind(), ErrorKind::Panicked, "{policy:?}");
        assert_eq!(executor.flush(), Ok(()), "{policy:?}");
    }
}

#[test]
fn flush_after_recovery_waits_for_the_hook_of_a_dropped_producer() {
    let committed = Log::default();
    let executor = create_committing_builder(&committed).build_with(|_| Vec::new()).unwrap();
    let write_then_panic = |rows: &mut Vec<u32>| {
        rows.push(1);
        panic_silently("planned");
    };
    executor.producer().execute(0, write_then_panic).unwrap();
    assert_eq!(executor.flush().unwrap_err().kind(), ErrorKind::Poisoned);
    executor.recover(0, |_| ()).unwrap();
    assert_eq!(executor.flush(), Ok(()));
    assert_eq!(committed.to_vec(), vec![1]);
}

#[test]
fn flush_of_cancelled_tasks_reports_the_stripe() {
    type StopAction = fn(&Executor<u8>);
    let cases: [(PanicPolicy, StopAction, ErrorKind); 3] = [
        (PanicPolicy::Stop, |_| (), ErrorKind::Stopped),
        (PanicPolicy::Poison, |executor| executor.close(), ErrorKind::Poisoned),
        (PanicPolicy::Continue, |executor| executor.abort(), ErrorKind::Cancelled),
    ];
    for (policy, stop, expected_kind) in cases {
        let simulation = Simulation::new();
        let builder = create_builder(2).simulated(&simulation).panic_policy(policy).on_error(|_| ());
        let executor = builder.build_with(|_| 0).unwrap();
        executor.execute(At(1), |_| panic_silently("planned")).unwrap();
        executor.execute(At(1), |count| *count += 1).unwrap();
        stop(&executor);
        simulation.run_until_idle();
        let error = executor.flush().unwrap_err();
        assert_eq!(error.kind(), expected_kind);
        assert_eq!(error.stripe(), Some(1));
        assert_eq!(error.task_status(), TaskStatus::Partial);
        assert_eq!(executor.flush_stripes([0], None), Ok(()));
    }
}

#[test]
fn a_flush_waits_for_the_drop_of_a_discarded_task() {
    struct BlockingDrop {
        entered: Gate,
        released: Gate,
    }
    impl Drop for BlockingDrop {
        fn drop(&mut self) {
            self.entered.open();
            self.released.wait();
        }
    }
    let builder = create_builder(1).unordered_capacity(1).when_unordered_full(WhenUnorderedFull::DiscardOldest);
    let executor = builder.build().unwrap();
    let entered = Gate::default();
    let released = Gate::default();
    let blocker = block_stripe(&executor, 0);
    let capture = BlockingDrop { entered: entered.clone(), released: released.clone() };
    executor.execute_any(move || drop(capture)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| executor.execute_any(|| ()).unwrap());
        entered.wait();
        drop(blocker);
        executor.flush_stripes([0], None).unwrap();
        let flush_result = executor.flush_timeout(ms(20));
        released.open();
        assert_eq!(flush_result.unwrap_err().kind(), ErrorKind::Timeout);
    });
    assert_eq!(executor.flush(), Ok(()));
}
