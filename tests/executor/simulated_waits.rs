//! Programs that terminate on real threads also terminate in a simulation.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use striped_executor::{At, Builder, Group, Handle, Simulation, WhenFull};

use crate::support::*;

/// Runs `program` on real threads, in an unseeded simulation and in six seeded ones. Its argument creates a builder
/// from a stripe count.
fn run_in_every_mode(program: impl Fn(&dyn Fn(usize) -> Builder)) {
    let run_with = |simulation: Option<Simulation>| {
        program(&|stripe_count| {
            create_builder(stripe_count).simulated(simulation.as_ref()).lane_bytes(MIN_LANE_BYTES).unordered_capacity(2)
        });
    };
    run_with(None);
    run_with(Some(Simulation::new()));
    for seed in 0..6 {
        run_with(Some(Simulation::seeded(seed)));
    }
}

#[test]
fn caller_that_polls_in_a_loop_makes_progress() {
    run_in_every_mode(|new_builder| {
        let executor = new_builder(2).when_full(WhenFull::Reject).build().unwrap();
        for _ in 0..200 {
            while executor.broadcast(|()| ()).into_iter().any(|reply| reply.is_err()) {}
        }
        let mut reply = loop {
            if let Ok(reply) = executor.try_submit(0, |()| ()) {
                break reply;
            }
        };
        while reply.try_take().is_none() {}
        executor.close();
        while !executor.is_terminated() {}
        assert_eq!(shutdown_and_verify(executor).completed, 401);
    });
}

#[test]
fn task_that_retries_in_a_loop_makes_progress() {
    run_in_every_mode(|new_builder| {
        let executor = new_builder(2).build().unwrap();
        let handle = executor.handle();
        let send_all = move |(): &mut ()| {
            for _ in 0..300 {
                while handle.try_execute(At(1), |()| ()).is_err() {}
            }
        };
        executor.submit(At(0), send_all).unwrap().wait().unwrap();
        assert_eq!(shutdown_and_verify(executor).completed, 301);
    });
}

#[derive(Clone)]
struct Stage {
    handle: Handle,
    /// Whether the other stage sends keyed tasks to this one. Otherwise it sends unordered tasks.
    is_keyed: bool,
}

/// Forwards a message between two stages for `hop_count` hops, or until `is_stopped` is set.
fn forward_message([target, source]: [Stage; 2], hop_count: u64, is_stopped: Arc<AtomicBool>) {
    if hop_count == 0 || is_stopped.load(SeqCst) {
        return;
    }
    let Stage { handle, is_keyed } = target.clone();
    let send_reply = move || forward_message([source, target], hop_count - 1, is_stopped);
    if is_keyed {
        handle.execute(0, |()| send_reply()).unwrap();
    } else {
        handle.execute_any(send_reply).unwrap();
    }
}

#[test]
fn outside_submitter_makes_progress_while_two_stages_flood_each_other() {
    for case in 0..16 {
        let [is_first_keyed, is_second_keyed, is_caller_keyed, is_endless] =
            [0, 1, 2, 3].map(|bit| case >> bit & 1 == 1);
        run_in_every_mode(|new_builder| {
            let [first, second] = [(); 2].map(|()| new_builder(1).build().unwrap());
            let stages = [(&first, is_first_keyed), (&second, is_second_keyed)];
            let mut stages = stages.map(|(executor, is_keyed)| Stage { handle: executor.handle(), is_keyed });
            let is_stopped = Arc::new(AtomicBool::new(false));
            let log = Log::default();
            for source in [&second, &first] {
                let route = stages.clone();
                let is_stopped = Arc::clone(&is_stopped);
                let hop_count = if is_endless { u64::MAX } else { 3 };
                let flood = move |(): &mut ()| {
                    for _ in 0..30 {
                        forward_message(route.clone(), hop_count, is_stopped.clone());
                    }
                };
                source.execute(0, flood).unwrap();
                stages.reverse();
            }
            for _ in 0..30 {
                if is_caller_keyed {
                    first.execute(0, log.create_task(())).unwrap();
                } else {
                    first.execute_any(log.create_unordered_task(())).unwrap();
                }
            }
            is_stopped.store(true, SeqCst);
            Group::new().with(&first).with(&second).drain(TEST_TIMEOUT).unwrap();
            assert_eq!(log.len(), 30);
            assert_eq!(shutdown_and_verify(first).panicked, 0);
            assert_eq!(shutdown_and_verify(second).panicked, 0);
        });
    }
}

#[test]
fn cycle_through_the_unordered_queue_of_one_stripe_terminates_with_stealing_off() {
    run_in_every_mode(|new_builder| {
        let first = new_builder(1).build().unwrap();
        let second = new_builder(2).stealing(false).build().unwrap();
        let first_handle = first.handle();
        let second_handle = second.handle();
        // Back-pressure pauses each stripe on the other. The idle stripe of `second` cannot steal the queued tasks.
        let flood_second = move |(): &mut ()| {
            let flood_first = move |(): &mut ()| {
                for _ in 0..300 {
                    first_handle.execute(0, |()| ()).unwrap();
                }
            };
            second_handle.submit(At(1), flood_first).unwrap().wait().unwrap();
            for _ in 0..300 {
                second_handle.execute_any(|| ()).unwrap();
            }
        };
        first.execute(0, flood_second).unwrap();
        Group::new().with(&first).with(&second).quiesce(TEST_TIMEOUT, || ()).unwrap();
        assert_eq!(shutdown_and_verify(first).completed, 301);
        assert_eq!(shutdown_and_verify(second).completed, 301);
    });
}
