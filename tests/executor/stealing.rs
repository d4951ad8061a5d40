use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use striped_executor::{ErrorKind, Handle};

use crate::support::*;

#[test]
fn without_stealing_unordered_tasks_are_distributed_evenly_and_never_move() {
    let executor = create_builder(4).stealing(false).build().unwrap();
    let blocker = block_stripe(&executor, 0);
    for _ in 0..400 {
        executor.execute_any(|| ()).unwrap();
    }
    wait_until("the other stripes have emptied their queues", || {
        executor.stats().stripes[1..].iter().all(|stripe| stripe.queued == 0 && !stripe.active)
    });
    assert!((97..=103).contains(&executor.stats().stripes[0].queued), "{}", executor.stats());
    drop(blocker);
    executor.flush().unwrap();
    assert_eq!(executor.stats().total.stolen, 0);
    assert_eq!(shutdown_and_verify(executor).completed, 401);
}

#[test]
fn parked_stripe_wakes_to_steal_unordered_but_not_keyed_tasks_from_a_blocked_stripe() {
    let executor = create_builder(2).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    executor.execute_at(0, log.create_task(usize::MAX)).unwrap();
    for number in 0..20 {
        wait_until("stripe 1 has parked", || executor.stats().stripes[1].parks > 0);
        executor.execute_any(log.create_unordered_task(number)).unwrap();
        assert_eq!(log.wait_for_entries(number + 1), Vec::from_iter(0..=number));
    }
    assert!(executor.stats().stripes[1].stolen >= 8);
    // The keyed task is not stolen during shutdown either.
    executor.close();
    assert_eq!(executor.stats().stripes[0].queued, 1);
    drop(blocker);
    assert_eq!(shutdown_and_verify(executor).completed, 22);
    assert_eq!(log.len(), 21);
}

#[test]
fn spawned_tasks_run_lifo_on_their_owner_and_fifo_when_stolen() {
    for (stripe_count, expected) in [(1, [4, 3, 2, 1, 0]), (2, [0, 1, 2, 3, 4])] {
        let executor = create_builder(stripe_count).build().unwrap();
        let log = Log::default();
        let handle = executor.handle();
        let task_log = log.clone();
        executor
            .execute_at(0, move |()| {
                for number in 0..5 {
                    handle.execute_any(task_log.create_unordered_task(number)).unwrap();
                }
                if stripe_count == 2 {
                    task_log.wait_for_entries(5);
                }
            })
            .unwrap();
        assert_eq!(log.wait_for_entries(5), expected);
        shutdown_and_verify(executor);
    }
}

#[test]
fn a_tree_of_tasks_far_larger_than_the_queues_finishes() {
    fn spawn_subtree(handle: Handle, leaves: Log<()>, depth: u32) {
        if depth == 0 {
            leaves.push(());
            return;
        }
        for _ in 0..10 {
            let child_handle = handle.clone();
            let leaves = leaves.clone();
            handle.execute_any(move || spawn_subtree(child_handle, leaves, depth - 1)).unwrap();
        }
    }
    let executor = create_builder(3).unordered_capacity(2).build().unwrap();
    let leaves = Log::default();
    spawn_subtree(executor.handle(), leaves.clone(), 4);
    leaves.wait_for_entries(10_000);
    assert_eq!(shutdown_and_verify(executor).completed, 11_110);
}

#[test]
fn reserved_stripes_run_no_unordered_task_including_those_they_submit() {
    let executor = create_builder(2).reserve_for_keyed([0]).build().unwrap();
    let log = Log::default();
    let handle = executor.handle();
    let task_log = log.clone();
    let submit_unordered = move |(): &mut ()| {
        for _ in 0..50 {
            let log = task_log.clone();
            handle.execute_any(move || log.push(get_worker_suffix())).unwrap();
        }
    };
    executor.execute_at(0, submit_unordered).unwrap();
    assert_eq!(log.wait_for_entries(50), ["1"; 50]);

    let all_reserved = create_builder(1).reserve_for_keyed([0]).build().unwrap();
    assert_eq!(all_reserved.execute_any(|| ()).unwrap_err().kind(), ErrorKind::NoWorker);
}

#[test]
fn keyed_and_unordered_backlogs_do_not_starve_each_other() {
    let executor = create_builder(1).lane_bytes(1 << 20).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    for _ in 0..4000 {
        executor.execute(0, log.create_task("keyed")).unwrap();
        executor.execute_any(log.create_unordered_task("unordered")).unwrap();
    }
    drop(blocker);
    let first_entries = log.wait_for_entries(1100);
    assert!(first_entries.contains(&"keyed"));
    assert!(first_entries.contains(&"unordered"));
}

#[test]
fn self_resubmitting_task_starves_no_other_task() {
    fn resubmit(handle: Handle) {
        let _ = handle.clone().execute_any(|| resubmit(handle));
    }
    for stripe_count in [1, 2] {
        let executor = create_builder(stripe_count).build().unwrap();
        let log = Log::default();
        let gate = Gate::default();
        let handle = executor.handle();
        let older_task = log.create_unordered_task("older");
        let task_gate = gate.clone();
        if stripe_count == 2 {
            let handle = handle.clone();
            executor.execute_at(1, |()| resubmit(handle)).unwrap();
        }
        // With one stripe, the older task is below the resubmitting task in the same deque. With two, it is on a
        // blocked stripe while the other stripe always has work.
        executor
            .execute_at(0, move |()| {
                handle.execute_any(older_task).unwrap();
                if stripe_count == 1 { resubmit(handle) } else { task_gate.wait() }
            })
            .unwrap();
        log.wait_for_entries(1);
        gate.open();
        executor.flush().unwrap();
        shutdown_and_verify(executor);
    }
}

#[test]
fn submitters_that_preempt_each_other_lose_no_unordered_task() {
    const TASKS_PER_THREAD: u64 = 20_000;
    let executor = create_builder(2).unordered_capacity(64).build().unwrap();
    let sum = Arc::new(AtomicU64::new(0));
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                for number in 1..=TASKS_PER_THREAD {
                    let sum = Arc::clone(&sum);
                    executor.execute_any(move || _ = sum.fetch_add(number, Relaxed)).unwrap();
                }
            });
        }
    });
    assert_eq!(shutdown_and_verify(executor).completed, 6 * TASKS_PER_THREAD);
    assert_eq!(sum.load(Relaxed), 3 * TASKS_PER_THREAD * (TASKS_PER_THREAD + 1));
}
