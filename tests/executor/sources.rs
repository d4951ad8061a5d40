//! Sources are polled when the stripe is idle and under load, but not while it is quiesced, paused or poisoned.

use std::sync::mpsc;

use striped_executor::{Executor, Group, PanicPolicy, Simulation};

use crate::support::*;
use crate::timers::{TestState, build_test_executor, run_on_stripe};

/// Registers a source on stripe 0 that increments `tick_count` for each message sent through the returned sender.
fn add_channel_source(executor: &Executor<TestState>) -> (mpsc::Sender<()>, striped_executor::SourceId) {
    let (sender, receiver) = mpsc::channel();
    let poll_channel = move |state: &mut TestState| {
        let has_message = receiver.try_recv().is_ok();
        if has_message {
            state.tick_count += 1;
        }
        has_message
    };
    let source_id = run_on_stripe(executor, |state| state.context.poll(poll_channel));
    (sender, source_id)
}

fn get_poll_count(executor: &Executor<TestState>) -> u64 {
    executor.stats().total.polls
}

#[test]
fn a_source_is_polled_when_idle_and_under_load_and_its_work_is_counted_and_timed() {
    fn resubmit(state: &mut TestState) {
        _ = state.context.execute(0, resubmit);
    }
    for mode in IdleMode::ALL {
        let executor = build_test_executor(mode.create_builder(1));
        let (sender, source) = add_channel_source(&executor);
        for sent_count in 1..=20 {
            if sent_count == 10 {
                wait_until("nine polls and one task have been timed", || executor.latency().run.len() == 9 + 1);
                run_on_stripe(&executor, resubmit);
            }
            sender.send(()).unwrap();
            wait_until("the message has been polled", || get_poll_count(&executor) == sent_count);
        }
        assert_eq!(
            run_on_stripe(&executor, move |state| [(); 2].map(|()| state.context.stop_polling(source))),
            [true, false]
        );
        assert!(sender.send(()).is_err(), "`stop_polling` must drop the closure");
        shutdown_and_verify(executor);
    }
}

#[test]
fn always_ready_sources_starve_no_task_timer_or_other_source() {
    let batch_end_log = Log::default();
    let log = Log::default();
    let hook_log = batch_end_log.clone();
    let executor = build_test_executor(
        create_builder(1).on_batch_end(move |state: &mut TestState| hook_log.push(state.tick_count)),
    );
    let timer_log = log.clone();
    let (sender, _) = add_channel_source(&executor);
    sender.send(()).unwrap();
    wait_until("a batch has ended after the message", || batch_end_log.to_vec().contains(&1));
    run_on_stripe(&executor, move |state| {
        state.tick_count += 1;
        for _ in 0..2 {
            _ = state.context.poll(|_| {
                spin_micros(30);
                true
            });
        }
        state.context.after(ms(1), move |_| timer_log.push(()));
    });
    let (last_sender, _) = add_channel_source(&executor);
    last_sender.send(()).unwrap();
    wait_until("the task, the timer and the last source have run", || {
        run_on_stripe(&executor, |state| state.tick_count) == 3 && log.len() == 1
    });
    shutdown_and_verify(executor);
}

#[test]
fn slow_round_of_empty_sources_yields_to_tasks_and_lets_the_stripe_park() {
    let executor = build_test_executor(create_builder(1));
    let add_sources = |state: &mut TestState| {
        for _ in 0..10 {
            _ = state.context.poll(|state| {
                state.tick_count += 1;
                spin_micros(30);
                false
            });
        }
        state.context.stats().total.parks
    };
    let park_count = run_on_stripe(&executor, add_sources);
    let tick_counts = Log::default();
    wait_until("the stripe has parked", || executor.stats().total.parks > park_count);
    let blocker = block_stripe(&executor, 0);
    for _ in 0..20 {
        let tick_counts = tick_counts.clone();
        executor
            .execute(0, move |state| {
                spin_micros(50);
                tick_counts.push(state.tick_count);
            })
            .unwrap();
    }
    drop(blocker);
    executor.flush().unwrap();
    assert!(tick_counts.to_vec().windows(2).all(|pair| pair[1] - pair[0] <= 2), "{:?}", tick_counts.to_vec());
}

#[test]
fn no_source_is_polled_during_a_quiesce_or_on_a_poisoned_stripe() {
    let executor = build_test_executor(create_builder(1));
    let (sender, _) = add_channel_source(&executor);
    let send_and_wait = || {
        sender.send(()).unwrap();
        std::thread::sleep(ms(5));
        get_poll_count(&executor)
    };
    assert_eq!(Group::new().with(&executor).quiesce(TEST_TIMEOUT, send_and_wait), Ok(0));
    wait_until("polling resumes after the quiesce", || get_poll_count(&executor) == 1);
    executor.submit(0, |_| panic_silently("in a task")).unwrap().wait().unwrap_err();
    assert_eq!(send_and_wait(), 1);
    executor.recover(0, |_| ()).unwrap();
    wait_until("polling resumes after recovery", || get_poll_count(&executor) == 2);
}

#[test]
fn a_paused_stripe_fires_timers_and_polls_no_source() {
    let executor = build_test_executor(create_builder(1));
    let downstream = create_builder(1).lane_bytes(MIN_LANE_BYTES).build().unwrap();
    let (sender, _) = add_channel_source(&executor);
    let blocker = block_stripe(&downstream, 0);
    let downstream_handle = downstream.handle();
    run_on_stripe(&executor, move |state| {
        for _ in 0..500 {
            downstream_handle.execute(0, |()| ()).unwrap();
        }
        state.context.every(ms(1), |_| ());
    });
    wait_until("the flooding task has returned", || executor.stats().total.timers_fired > 0);
    sender.send(()).unwrap();
    let fired_count = executor.stats().total.timers_fired;
    wait_until("more timers have fired", || executor.stats().total.timers_fired > fired_count + 5);
    assert_eq!(get_poll_count(&executor), 0);
    drop(blocker);
    wait_until("polling resumes after the pause", || get_poll_count(&executor) == 1);
}

#[test]
fn source_that_floods_its_own_stripe_is_throttled_and_loses_no_message() {
    let simulation = Simulation::new();
    let executor =
        build_test_executor(create_builder(1).lane_bytes(MIN_LANE_BYTES).inside_bytes(1 << 20).simulated(&simulation));
    let mut messages = 0..100_000;
    let route_message = move |state: &mut TestState| {
        let has_message = messages.next().is_some();
        if has_message {
            state.context.execute(0, |state| state.tick_count += 1).unwrap();
        }
        has_message
    };
    run_on_stripe(&executor, |state| state.context.poll(route_message));
    simulation.run_until_idle();
    assert_eq!(run_on_stripe(&executor, |state| state.tick_count), 100_000);
}

#[test]
fn a_source_that_always_panics_is_counted_and_lets_the_stripe_park() {
    let executor = build_test_executor(create_builder(1).panic_policy(PanicPolicy::Continue));
    let park_count = run_on_stripe(&executor, |state| {
        state.context.poll(|_| {
            panic_silently("in a poll");
            false
        });
        state.context.stats().total.parks
    });
    wait_until("the stripe has parked and polled again", || {
        executor.stats().total.parks > park_count + 1 && get_poll_count(&executor) > 3
    });
    assert!(shutdown_and_verify(executor).panicked > 3);
}

#[test]
fn panicking_source_is_dropped_before_the_state_is_rebuilt() {
    let sockets = TokenCounter::default();
    let open_socket_counts = Log::default();
    let builder = create_builder(1).panic_policy(PanicPolicy::Restart);
    let builder_log = open_socket_counts.clone();
    let create_state = move |context: striped_executor::Context<()>| {
        builder_log.push(sockets.live_count());
        let socket = sockets.create_token();
        let is_first_build = builder_log.len() == 1;
        context.poll(move |()| {
            // The closure owns the socket until the source is dropped.
            let _socket = &socket;
            if is_first_build {
                panic_silently("in a poll");
            }
            false
        });
    };
    let _executor = builder.build_with_context(create_state).unwrap();
    wait_until("the state has been rebuilt", || open_socket_counts.len() == 2);
    assert_eq!(open_socket_counts.to_vec(), [0, 0]);
}

#[cfg(all(feature = "fd", unix))]
mod descriptors {
    use std::net::UdpSocket;
    use std::rc::Rc;

    use super::*;

    fn listen_on_sockets(
        executor: &Executor<TestState>,
        socket_count: usize,
        poll_log: &Log<()>,
    ) -> Vec<std::net::SocketAddr> {
        let add_socket_source = |poll_log: Log<()>| {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.set_nonblocking(true).unwrap();
            let address = socket.local_addr().unwrap();
            run_on_stripe(executor, move |state| {
                let socket = Rc::new(socket);
                state
                    .context
                    .poll_fd(Rc::clone(&socket), move |_| {
                        poll_log.push(());
                        socket.recv(&mut [0; 8]).is_ok()
                    })
                    .unwrap();
            });
            address
        };
        std::iter::repeat_n(poll_log.clone(), socket_count).map(add_socket_source).collect()
    }

    #[test]
    fn datagrams_tasks_and_timers_all_wake_a_stripe_that_is_parked_on_its_sockets() {
        for (mode, socket_count) in
            [(IdleMode::SpinThenPark, 1), (IdleMode::Park, 1), (IdleMode::Park, 40), (IdleMode::Spin, 40)]
        {
            let executor = build_test_executor(mode.create_builder(1));
            let poll_log = Log::default();
            let addresses = listen_on_sockets(&executor, socket_count, &poll_log);
            let sender = UdpSocket::bind("127.0.0.1:0").unwrap();
            let initial_poll_count = poll_log.len();
            for round in 1..=30 {
                std::thread::sleep(std::time::Duration::from_micros(round * 10));
                for _ in 0..3 {
                    sender.send_to(b"quote", addresses[round as usize * 7 % socket_count]).unwrap();
                }
                wait_until("all three datagrams have been read", || get_poll_count(&executor) == 3 * round);
                executor.execute_after(0, std::time::Duration::from_micros(round * 60), |_| ()).unwrap();
                wait_until("the timer has fired", || executor.stats().total.timers_fired == round);
            }
            assert!(
                socket_count == 1 || poll_log.len() - initial_poll_count < 40 * 10,
                "idle sockets were read {} times",
                poll_log.len()
            );
            assert_eq!(executor.stats().stripes[0].backstop_wakes, 0);
            shutdown_and_verify(executor);
            // A child process of another test holds copies of the descriptors until it calls `exec`.
            wait_until("the sockets have been closed", || {
                addresses.iter().all(|address| UdpSocket::bind(address).is_ok())
            });
        }
    }

    #[test]
    fn parked_stripe_does_not_poll_a_socket_until_it_is_readable() {
        let executor = build_test_executor(IdleMode::Park.create_builder(1));
        let poll_log = Log::default();
        listen_on_sockets(&executor, 1, &poll_log);
        let start = std::time::Instant::now();
        std::thread::sleep(ms(500));
        // A few polls precede the first park. A stripe that parked for only 1 ms at a time would make hundreds.
        let poll_count = poll_log.len();
        assert!(poll_count as u128 <= 10 + start.elapsed().as_millis() / 32, "{poll_count} polls");
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn regular_file_is_rejected_with_the_cause() {
        let rejection = run_on_stripe(&build_test_executor(create_builder(1)), |state| {
            state.context.poll_fd(tempfile::tempfile().unwrap(), |_| false)
        })
        .unwrap_err();
        assert_eq!(rejection.kind(), striped_executor::ErrorKind::Io);
        assert!(rejection.to_string().contains("cannot wait for the descriptor"));
        assert!(std::error::Error::source(&rejection).is_some());
    }
}

#[test]
fn self_replacing_source_starves_no_task() {
    struct Connection {
        context: striped_executor::Context<Connection>,
        source: Option<striped_executor::SourceId>,
        attempts: u64,
    }
    fn reconnect(connection: &mut Connection) -> bool {
        if let Some(old_source) = connection.source.replace(connection.context.poll(reconnect)) {
            _ = connection.context.stop_polling(old_source);
        }
        connection.attempts += 1;
        false
    }
    let executor =
        create_builder(1).build_with_context(|context| Connection { context, source: None, attempts: 0 }).unwrap();
    executor.execute(0, |connection| _ = reconnect(connection)).unwrap();
    wait_until("the source has made more than 100 attempts", || {
        executor.submit(0, |connection| connection.attempts).unwrap().wait().unwrap() > 100
    });
}

#[test]
#[cfg(all(feature = "fd", target_os = "linux"))]
fn poll_fd_does_not_duplicate_the_descriptor_and_stopping_a_reused_number_affects_no_other_source() {
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixDatagram;

    #[allow(unsafe_code)]
    fn replace_descriptor(descriptor: &UnixDatagram, socket: &UnixDatagram) {
        // SAFETY: both descriptors are open, and both remain open and owned by their sockets after `dup2`.
        assert_eq!(unsafe { libc::dup2(socket.as_raw_fd(), descriptor.as_raw_fd()) }, descriptor.as_raw_fd());
    }

    let executor = build_test_executor(create_builder(1));
    let log = Log::default();
    let (receiver, sender) = UnixDatagram::pair().unwrap();
    receiver.set_nonblocking(true).unwrap();
    let received = log.clone();
    let open_sources = move |state: &mut TestState| {
        // With this many descriptors, the stripe polls only those that the kernel reports as ready.
        let idle_sockets = Vec::from_iter((0..4).map(|_| UnixDatagram::unbound().unwrap()));
        for socket in idle_sockets.iter() {
            _ = state.context.poll_fd(socket, |_| false).unwrap();
        }
        let target = std::fs::read_link(format!("/proc/self/fd/{}", idle_sockets[0].as_raw_fd())).ok();
        let entries = std::fs::read_dir("/proc/self/fd").unwrap();
        assert_eq!(
            entries.filter(|entry| std::fs::read_link(entry.as_ref().unwrap().path()).ok() == target).count(),
            1
        );

        // One descriptor number refers to the receiver, then to another socket, and then to the receiver again.
        let reused_descriptor = receiver.try_clone().unwrap();
        let other_socket = UnixDatagram::unbound().unwrap();
        let socket = receiver.try_clone().unwrap();
        let receive = move |_: &mut TestState| match socket.recv(&mut [0]) {
            Ok(length) => {
                received.push(length);
                true
            }
            Err(_) => false,
        };
        state.context.poll_fd(&reused_descriptor, receive).unwrap();
        replace_descriptor(&reused_descriptor, &other_socket);
        let other_source = state.context.poll_fd(&reused_descriptor, |_| false).unwrap();
        replace_descriptor(&reused_descriptor, &receiver);
        let duplicate_source = state.context.poll_fd(&reused_descriptor, |_| false).unwrap();
        assert!(state.context.stop_polling(other_source));
        assert!(state.context.stop_polling(duplicate_source));
        idle_sockets
    };
    let _idle_sockets = run_on_stripe(&executor, open_sources);
    for count in 1..=3 {
        sender.send(b"x").unwrap();
        assert_eq!(log.wait_for_entries(count), vec![1; count]);
    }
}
