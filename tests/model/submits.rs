//! Every submit method, called by a client through a `Producer` or a `Handle`, and the checks of its result.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use fastrand::Rng;
use striped_executor::{Ahead, At, Error, ErrorKind, Handle, Producer, Reply, SubmitError, TaskStatus};

use crate::history::{Acceptance, Address, TaskKind};
use crate::joint_tasks::{JointTask, record_joint_acceptance};
use crate::scenario::{LONG_TIMEOUT, Scenario};
use crate::tasks::{State, Task, choose_delay, expect_warm_ups, record_acceptance, record_deadline, record_submit};

pub enum Submitter<'a> {
    Producer(&'a mut Producer<State>),
    Handle(&'a Handle<State>),
}

/// Calls a method on either variant of `Submitter`. `Producer` and `Handle` have the same methods but no common trait.
macro_rules! call {
    ($submitter:expr, $($call:tt)+) => {
        match &mut $submitter {
            Submitter::Producer(producer) => producer.$($call)+,
            Submitter::Handle(handle) => handle.$($call)+,
        }
    };
}

/// Like `call!`, for a method that returns a future. Unless `$is_awaited`, the future is dropped after one poll.
macro_rules! poll_call {
    ($submitter:expr, $is_awaited:expr, $($call:tt)+) => {
        match &mut $submitter {
            Submitter::Producer(producer) => run_future(producer.$($call)+, $is_awaited),
            Submitter::Handle(handle) => run_future(handle.$($call)+, $is_awaited),
        }
    };
}

/// Sends the request for `$shape` in `$mode`. Returns `None` if its future was dropped while pending.
macro_rules! send_request {
    ($submitter:expr, $mode:expr, $($shape:tt)+) => {{
        let request = call!($submitter, request()).$($shape)+;
        match $mode {
            SendMode::ByPolicy => Some(request.send()),
            SendMode::Try => Some(request.try_send()),
            SendMode::Timeout(timeout) => Some(request.send_timeout(timeout)),
            SendMode::Async { is_awaited } => run_future(request.send_async(), is_awaited),
        }
    }};
}

#[derive(Clone, Copy)]
enum SendMode {
    ByPolicy,
    Try,
    Timeout(Duration),
    Async { is_awaited: bool },
}

impl SendMode {
    fn choose(rng: &mut Rng) -> Self {
        match rng.u8(..5) {
            0 => Self::ByPolicy,
            1 => Self::Try,
            2 => Self::Timeout(choose_timeout(rng)),
            selector => Self::Async { is_awaited: selector == 3 },
        }
    }

    fn get_timeout(self) -> Duration {
        if let Self::Timeout(timeout) = self { timeout } else { LONG_TIMEOUT }
    }
}

/// Records the result of `send_request!` for task `id`, and returns its value if the task was accepted.
fn record_request<T, F>(
    scenario: &Scenario,
    id: usize,
    mode: SendMode,
    result: Option<Result<T, SubmitError<F>>>,
) -> Option<T> {
    let Some(result) = result else {
        record_acceptance(scenario, id, Acceptance::Rejected);
        return None;
    };
    let result = record_submit(scenario, id, result);
    check_outside_error(scenario, result.as_ref().err().copied(), mode.get_timeout());
    result.ok()
}

/// Polls `future` to completion if `is_awaited`, and otherwise once. Returns `None` if it was dropped while pending.
pub fn run_future<T>(future: impl Future<Output = T>, is_awaited: bool) -> Option<T> {
    struct ThreadWaker(std::thread::Thread);
    impl Wake for ThreadWaker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let mut future = pin!(future);
    let waker = Waker::from(Arc::new(ThreadWaker(std::thread::current())));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return Some(value),
            Poll::Pending if is_awaited => std::thread::park(),
            Poll::Pending => return None,
        }
    }
}

/// Records `result`, and checks that it is consistent with the history of task `id`.
pub fn record_result(scenario: &Scenario, id: usize, result: Result<usize, Error>) {
    let mut history = scenario.lock_history();
    let summary = result.as_ref().map_err(|error| (error.kind(), error.task_status()));
    history.record_event(format!("task {id} returns {summary:?}"));
    let task = &mut history.tasks[id];
    let is_consistent = match summary {
        Ok(&value) => value == id && task.ran_at.is_some(),
        Err((_, TaskStatus::Ran)) => task.has_panicked,
        Err((_, TaskStatus::NotRun)) => {
            task.is_reported_not_run = true;
            true
        }
        Err((_, status)) => status == TaskStatus::Queued,
    };
    history.check_task(id, is_consistent, &format!("is inconsistent with its result, {result:?}"));
}

/// Checks that a client's call neither reported a deadlock nor timed out after `LONG_TIMEOUT`.
pub fn check_outside_error(scenario: &Scenario, kind: Option<ErrorKind>, timeout: Duration) {
    let is_hang = kind == Some(ErrorKind::Deadlock) || kind == Some(ErrorKind::Timeout) && timeout == LONG_TIMEOUT;
    scenario.lock_history().check(!is_hang, |history| format!("{kind:?} after `{:?}`", history.trace.last()));
}

pub fn choose_timeout(rng: &mut Rng) -> Duration {
    [Duration::ZERO, Duration::from_micros(300), LONG_TIMEOUT][rng.usize(..3)]
}

/// The parameters of a client's submits to one address.
pub struct SubmitContext<'a> {
    pub scenario: &'a Arc<Scenario>,
    pub rng: &'a mut Rng,
    pub submitter: Submitter<'a>,
    pub address: Address,
    pub key: u8,
}

impl SubmitContext<'_> {
    fn create_task(&mut self, kind: TaskKind) -> Task {
        Task::new(self.scenario, self.rng, self.address, kind)
    }

    /// Makes random submits in the closure of `keep_warm`, if that is called.
    pub fn keep_warm(self) {
        let Self { scenario, rng, submitter, address, key } = self;
        let mut send_no_ops = |submitter: Submitter<'_>| {
            let _mode_guard = expect_warm_ups(true);
            SubmitContext { scenario, rng, submitter, address, key }.perform_random_submits();
        };
        match submitter {
            Submitter::Producer(producer) => producer.keep_warm(|producer| send_no_ops(Submitter::Producer(producer))),
            Submitter::Handle(handle) => handle.keep_warm(|handle| send_no_ops(Submitter::Handle(handle))),
        };
    }

    /// Calls a random submit method, once or in a burst.
    pub fn perform_random_submits(&mut self) {
        let burst_length = if self.rng.u8(..8) == 0 { self.rng.usize(2..50) } else { 1 };
        let call_selector = self.rng.u8(..25);
        match call_selector {
            0..10 => {
                for _ in 0..burst_length {
                    if call_selector >= 8 && self.rng.u8(..3) > 0 {
                        self.send_request();
                    } else {
                        self.execute(call_selector);
                    }
                }
            }
            10..13 => {
                for _ in 0..burst_length {
                    self.execute_unordered();
                }
            }
            13..15 => {
                for _ in 0..burst_length {
                    self.execute_delayed();
                }
            }
            15 => self.execute_batch(burst_length + 2),
            16..20 => self.submit(),
            20..23 => {
                for _ in 0..burst_length {
                    self.submit_multi();
                }
            }
            _ => self.broadcast(),
        }
    }

    /// Submits a keyed task without a reply. `call_selector`, which is below 10, selects the method.
    fn execute(&mut self, call_selector: u8) {
        let task = self.create_task(TaskKind::Keyed);
        let key = self.key;
        let scenario = self.scenario;
        let id = task.id;
        let timeout = if call_selector == 0 { choose_timeout(self.rng) } else { LONG_TIMEOUT };
        let run = move |state: &mut State| _ = task.run_keyed(state);
        let submit_result = match call_selector {
            0 => record_submit(scenario, id, call!(self.submitter, execute_timeout(key, timeout, run))),
            1 => record_submit(scenario, id, call!(self.submitter, try_execute(key, run))),
            2 => record_submit(scenario, id, call!(self.submitter, execute_at(self.address.stripe, run))),
            3 => {
                let run_with_key = move |state: &mut State, _: u8| run(state);
                record_submit(scenario, id, call!(self.submitter, update_with(key, run_with_key)))
            }
            4 => {
                let bytes = vec![id as u8; self.rng.usize(..300)];
                let check_and_run = move |state: &mut State, bytes: &[u8]| {
                    assert!(bytes.iter().all(|&byte| byte == id as u8));
                    run(state);
                };
                record_submit(scenario, id, call!(self.submitter, execute_with_bytes(key, &bytes, check_and_run)))
            }
            5 => {
                // The padding makes the task too large to be stored inline in the lane.
                let padding = [id as u8; 600];
                let check_and_run = move |state: &mut State| {
                    assert_eq!(padding, [id as u8; 600]);
                    run(state);
                };
                record_submit(scenario, id, call!(self.submitter, execute(key, check_and_run)))
            }
            6 | 7 => match poll_call!(self.submitter, call_selector == 6, execute_async(key, run)) {
                Some(submit_result) => record_submit(scenario, id, submit_result),
                None => {
                    record_acceptance(scenario, id, Acceptance::Rejected);
                    return;
                }
            },
            _ => record_submit(scenario, id, call!(self.submitter, execute(Ahead(key), run))),
        };
        check_outside_error(scenario, submit_result.err(), timeout);
    }

    /// Sends a request of a random shape in a random mode.
    fn send_request(&mut self) {
        let scenario = self.scenario;
        let key = self.key;
        let mut mode = SendMode::choose(self.rng);
        let shape_selector = self.rng.u8(..6);
        let task = self.create_task(match shape_selector {
            0 => TaskKind::Unordered,
            1 => TaskKind::Delayed,
            _ => TaskKind::Keyed,
        });
        let id = task.id;
        match shape_selector {
            0 => {
                let result = send_request!(self.submitter, mode, execute_any(move || task.run_unordered()));
                record_request(scenario, id, mode, result);
            }
            1 => {
                // If the policy does not wait, `delayed_bytes` may be held by tasks with long delays.
                if !scenario.settings[self.address.executor].waits_when_full() {
                    mode = SendMode::Try;
                }
                let delay = choose_delay(self.rng, /* may_be_long */ false);
                let read_clock = || (!scenario.is_simulated).then(Instant::now);
                let run = move |state: &mut State| _ = task.run_keyed(state);
                let send = || {
                    record_request(
                        scenario,
                        id,
                        mode,
                        send_request!(self.submitter, mode, execute_after(key, delay, run)),
                    )
                };
                record_deadline(scenario, id, delay, read_clock, send);
            }
            2 => {
                let run = move |state: &mut State, _: u8| _ = task.run_keyed(state);
                record_request(scenario, id, mode, send_request!(self.submitter, mode, update_with(key, run)));
            }
            3 => {
                let bytes = vec![id as u8; self.rng.usize(..300)];
                let run = move |state: &mut State, bytes: &[u8]| {
                    assert!(bytes.iter().all(|&byte| byte == id as u8));
                    task.run_keyed(state);
                };
                record_request(
                    scenario,
                    id,
                    mode,
                    send_request!(self.submitter, mode, execute_with_bytes(key, &bytes, run)),
                );
            }
            4 => {
                let result = send_request!(self.submitter, mode, submit(key, move |state| task.run_keyed(state)));
                if let Some(reply) = record_request(scenario, id, mode, result) {
                    self.consume_reply(id, reply);
                }
            }
            _ => {
                let result = send_request!(self.submitter, mode, execute(key, move |state| _ = task.run_keyed(state)));
                record_request(scenario, id, mode, result);
            }
        }
    }

    fn execute_batch(&mut self, task_count: usize) {
        let Self { scenario, rng, address, .. } = self;
        let stripe_count = scenario.settings[address.executor].stripe_count;
        let submit_all = |batch: &mut striped_executor::Batch<'_, State>| {
            for stripe in (0..task_count).map(|index| index % stripe_count) {
                let task = Task::new(scenario, rng, Address { stripe, ..*address }, TaskKind::Keyed);
                let id = task.id;
                let submit_result =
                    record_submit(scenario, id, batch.execute(At(stripe), move |state| _ = task.run_keyed(state)));
                check_outside_error(scenario, submit_result.err(), LONG_TIMEOUT);
            }
        };
        call!(self.submitter, batch(submit_all));
    }

    fn execute_unordered(&mut self) {
        let task = self.create_task(TaskKind::Unordered);
        let id = task.id;
        let run = move || task.run_unordered();
        let submit_result = record_submit(self.scenario, id, call!(self.submitter, execute_any(run)));
        check_outside_error(self.scenario, submit_result.err(), LONG_TIMEOUT);
    }

    fn execute_delayed(&mut self) {
        let task = self.create_task(TaskKind::Delayed);
        let scenario = self.scenario;
        // At the `delayed_bytes` limit, a long delay would block a later submit for the whole delay.
        let may_be_long = !scenario.settings[self.address.executor].waits_when_full();
        let delay = choose_delay(self.rng, may_be_long);
        let id = task.id;
        let read_clock = || (!scenario.is_simulated).then(Instant::now);
        let run = move |state: &mut State| _ = task.run_keyed(state);
        let send = || record_submit(scenario, id, call!(self.submitter, execute_after(self.key, delay, run)));
        let submit_result = record_deadline(scenario, id, delay, read_clock, send);
        check_outside_error(scenario, submit_result.err(), LONG_TIMEOUT);
    }

    /// Submits a keyed task with a reply.
    fn submit(&mut self) {
        let task = self.create_task(TaskKind::Keyed);
        let key = self.key;
        let scenario = self.scenario;
        let id = task.id;
        let call_selector = self.rng.u8(..5);
        let timeout = if call_selector == 0 { choose_timeout(self.rng) } else { LONG_TIMEOUT };
        let run = move |state: &mut State| task.run_keyed(state);
        let submit_result = match call_selector {
            0 => call!(self.submitter, submit_timeout(key, timeout, run)),
            1 => call!(self.submitter, try_submit(key, run)),
            2 => call!(self.submitter, submit(key, run)),
            _ => {
                let Some(result) = poll_call!(self.submitter, call_selector == 3, submit_async(key, run)) else {
                    return;
                };
                check_outside_error(scenario, result.as_ref().err().map(Error::kind), timeout);
                record_acceptance(scenario, id, classify_acceptance(&result));
                record_result(scenario, id, result);
                return;
            }
        };
        match record_submit(scenario, id, submit_result) {
            Ok(reply) => {
                if self.rng.u8(..4) == 0 {
                    // The history is locked, so that no check sees the cancellation before it is recorded.
                    let task = &mut scenario.lock_history().tasks[id];
                    task.is_withdrawn = reply.try_cancel();
                    task.is_reported_not_run = task.is_withdrawn;
                }
                self.consume_reply(id, reply);
            }
            Err(kind) => check_outside_error(scenario, Some(kind), timeout),
        }
    }

    /// Sends a multi-key task in a random mode, if the address supports one.
    fn submit_multi(&mut self) {
        let scenario = self.scenario;
        let create_part = |rng: &mut Rng, address, kind| Task::new(scenario, rng, address, kind);
        let Some(task) = JointTask::new(scenario, self.rng, self.address, create_part) else { return };
        let ids = task.list_ids();
        let mode = SendMode::choose(self.rng);
        let result = send_request!(self.submitter, mode, submit_multi(task.keys, move |states| task.run(states)));
        record_joint_acceptance(scenario, &ids[1..], matches!(result, Some(Ok(_))));
        if let Some(reply) = record_request(scenario, ids[0], mode, result)
            && self.rng.u8(..4) == 0
        {
            self.consume_reply(ids[0], reply);
        }
    }

    fn consume_reply(&mut self, id: usize, mut reply: Reply<usize>) {
        let call_selector = self.rng.u8(..6);
        let timeout = if call_selector == 0 { choose_timeout(self.rng) } else { LONG_TIMEOUT };
        let result = match call_selector {
            0 => Some(reply.wait_timeout(timeout)),
            1 => Some(reply.wait()),
            2 => reply.try_take(),
            3 | 4 => run_future(reply, /* is_awaited */ call_selector == 3),
            _ => None,
        };
        if let Some(result) = result {
            check_outside_error(self.scenario, result.as_ref().err().map(Error::kind), timeout);
            record_result(self.scenario, id, result);
        }
    }

    fn broadcast(&mut self) {
        let scenario = self.scenario;
        let stripes = 0..scenario.settings[self.address.executor].stripe_count;
        let create_subtask =
            |stripe| Task::new(scenario, self.rng, Address { stripe, ..self.address }, TaskKind::Keyed);
        let subtasks = Vec::from_iter(stripes.map(create_subtask));
        let ids = Vec::from_iter(subtasks.iter().map(|subtask| subtask.id));
        // Each subtask is dropped when it finishes, not together with the shared closure.
        let subtasks = Vec::from_iter(subtasks.into_iter().map(|subtask| std::sync::Mutex::new(Some(subtask))));
        let run = move |state: &mut State| {
            let subtask = subtasks[state.get_stripe()].lock().unwrap().take();
            subtask.expect("a stripe runs a broadcast once").run_keyed(state)
        };
        let result = match self.rng.u8(..5) {
            0 | 1 => {
                let mode = SendMode::choose(self.rng);
                let Some(replies) = send_request!(self.submitter, mode, broadcast(run)) else { return };
                for (id, reply) in ids.into_iter().zip(replies) {
                    record_acceptance(scenario, id, classify_acceptance(&reply));
                    match reply {
                        Ok(reply) => self.consume_reply(id, reply),
                        Err(rejection) => record_result(scenario, id, Err(rejection)),
                    }
                }
                return;
            }
            2 => Some(call!(self.submitter, broadcast(run)).wait()),
            call_selector => poll_call!(self.submitter, call_selector == 3, broadcast_async(run)),
        };
        match result {
            Some(Ok(values)) => {
                for (id, value) in ids.into_iter().zip(values) {
                    record_acceptance(scenario, id, Acceptance::Accepted);
                    record_result(scenario, id, Ok(value));
                }
            }
            Some(Err(error)) => {
                check_outside_error(scenario, Some(error.kind()), LONG_TIMEOUT);
                if error.task_status() == TaskStatus::NotRun {
                    for id in ids {
                        record_result(scenario, id, Err(error.clone()));
                    }
                }
            }
            None => {}
        }
    }
}

/// Classifies the result of a call whose error may be either a rejection or the failure of an accepted task.
fn classify_acceptance<T>(result: &Result<T, Error>) -> Acceptance {
    match result {
        Err(error) if error.task_status() == TaskStatus::NotRun && error.kind() != ErrorKind::Cancelled => {
            Acceptance::Rejected
        }
        _ => Acceptance::Accepted,
    }
}
