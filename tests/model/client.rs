//! A client that calls the executors from outside, and chooses each call at random.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use striped_executor::{Error, ErrorKind, Latest, Producer, Reply};

use crate::history::{Address, Source, TaskKind, Topic};
use crate::joint_tasks::{JointTask, record_joint_acceptance};
use crate::scenario::{LONG_TIMEOUT, Scenario};
use crate::submits::{SubmitContext, Submitter, check_outside_error, choose_timeout, record_result, run_future};
use crate::tasks::{State, Task, record_submit};

const KEY_COUNT: u8 = 6;

/// A client's producer and publisher for one executor.
struct Connection {
    producer: Producer<State>,
    is_producer_urgent: bool,
    producer_generation: u32,
    publisher: Latest<State, u8, u64>,
}

pub struct Client {
    scenario: Arc<Scenario>,
    index: usize,
    rng: Rng,
    connections: Vec<Connection>,
    latest_value: u64,
    /// The checkpoints whose results have not been seen, with their offsets.
    checkpoints: Vec<(usize, Reply<u64>)>,
}

impl Client {
    pub fn new(scenario: &Arc<Scenario>, index: usize, rng: Rng) -> Self {
        let connect = |executor| {
            let handle = scenario.get_handle(executor);
            let receive = move |state: &mut State, &key: &u8, value| {
                state.receive_value(Topic { executor, client: index, key }, value);
            };
            let producer = handle.producer();
            let publisher = handle.latest(receive);
            Connection { producer, is_producer_urgent: false, producer_generation: 0, publisher }
        };
        let connections = (0..scenario.settings.len()).map(connect).collect();
        Self { scenario: Arc::clone(scenario), index, rng, connections, latest_value: 0, checkpoints: Vec::new() }
    }

    pub fn perform_random_call(&mut self) {
        let executor = self.rng.usize(..self.connections.len());
        let key = self.rng.u8(..KEY_COUNT);
        match self.rng.u32(..1000) {
            0..600 => self.submit(executor, key),
            600..660 => self.submit_ordered(executor, key),
            660..685 => self.start_checkpoint(),
            685..700 => self.finish_checkpoints(),
            700..800 => self.publish(executor, key),
            800..880 => self.flush(executor),
            880..950 => self.recover(executor),
            950..975 => self.replace_producer(executor),
            975..999 => self.quiesce(),
            _ => self.stop_early(executor),
        }
    }

    fn submit(&mut self, executor: usize, key: u8) {
        let scenario = &self.scenario;
        let rng = &mut self.rng;
        let connection = &mut self.connections[executor];
        let handle = scenario.get_handle(executor);
        let client = self.index;
        let (submitter, is_urgent, source) = match rng.u8(..7) {
            0..3 => (Submitter::Handle(handle), false, Source::Handle { client }),
            3 => (Submitter::Handle(handle.urgent()), true, Source::Handle { client }),
            _ => {
                let source = Source::Producer { client, generation: connection.producer_generation };
                (Submitter::Producer(&mut connection.producer), connection.is_producer_urgent, source)
            }
        };
        let address = Address { executor, stripe: handle.stripe_of(key), is_urgent, source: Some(source) };
        let mut context = SubmitContext { scenario, rng, submitter, address, key };
        if context.rng.u8(..6) == 0 {
            context.keep_warm();
        } else {
            context.perform_random_submits();
        }
    }

    /// Publishes one to three values, then submits a task that must run after the last, sometimes on a new thread.
    fn publish(&mut self, executor: usize, key: u8) {
        let topic = Topic { executor, client: self.index, key };
        if self.scenario.is_simulated || self.rng.u8(..4) > 0 {
            self.publish_and_submit(topic, Some(Source::Handle { client: self.index }));
            return;
        }
        // Moving the publisher to the new thread may queue one proxy task, and moving it back may queue another.
        self.scenario.lock_history().executors[executor].max_untracked_count += 2;
        std::thread::scope(|scope| {
            scope.spawn(|| self.publish_and_submit(topic, None));
        });
    }

    fn publish_and_submit(&mut self, topic: Topic, source: Option<Source>) {
        let scenario = &self.scenario;
        let handle = self.scenario.get_handle(topic.executor);
        let mut preceding_value = None;
        for _ in 0..self.rng.u8(1..4) {
            self.latest_value += 1;
            let publish_result = self.connections[topic.executor].publisher.publish(topic.key, self.latest_value);
            let mut history = scenario.lock_history();
            history.record_event(format!("{topic:?} publishes: {}", publish_result.is_ok()));
            if publish_result.is_ok() {
                history.executors[topic.executor].published_count += 1;
                history.topics.entry(topic).or_default().last_published = self.latest_value;
                preceding_value = Some((topic, self.latest_value));
            }
        }
        let address =
            Address { executor: topic.executor, stripe: handle.stripe_of(topic.key), is_urgent: false, source };
        let mut task = Task::new(scenario, &mut self.rng, address, TaskKind::Keyed);
        task.preceding_value = preceding_value;
        let id = task.id;
        let submit_result =
            record_submit(scenario, id, handle.execute(topic.key, move |state| _ = task.run_keyed(state)));
        check_outside_error(scenario, submit_result.err(), LONG_TIMEOUT);
    }

    fn flush(&mut self, executor: usize) {
        let scenario = &self.scenario;
        let handle = self.scenario.get_handle(executor);
        let settings = &scenario.settings[executor];
        let call_selector = self.rng.u8(..5);
        let timeout = if call_selector < 2 { choose_timeout(&mut self.rng) } else { LONG_TIMEOUT };
        let stripe = if call_selector == 0 { Some(self.rng.usize(..settings.stripe_count)) } else { None };
        let start_time = {
            let mut history = scenario.lock_history();
            history.executors[executor].failure_report_count += 1;
            history.record_event(format!("executor {executor} is flushed"))
        };
        let flush_result = match call_selector {
            0 => Some(handle.flush_stripes(stripe, Some(timeout))),
            1 => Some(handle.flush_timeout(timeout)),
            2 => Some(handle.flush()),
            _ => run_future(handle.flush_async(), /* is_awaited */ call_selector == 3),
        };
        check_outside_error(scenario, flush_result.clone().and_then(Result::err).as_ref().map(Error::kind), timeout);
        if flush_result == Some(Ok(())) {
            let mut history = scenario.lock_history();
            history.executors[executor].failure_report_count -= 1;
            history.check_flushed(executor, stripe, start_time, settings);
        }
    }

    /// Sends a few tasks through a new ordered channel, and receives some or all of their results.
    fn submit_ordered(&mut self, executor: usize, key: u8) {
        let (scenario, rng) = (&self.scenario, &mut self.rng);
        let handle = scenario.get_handle(executor);
        let (mut sender, mut receiver) = handle.create_ordered_channel_with_capacity(4).expect("the capacity is valid");
        let mut accepted_ids = Vec::new();
        for key in key..key + rng.u8(1..=4) {
            let address = Address { executor, stripe: handle.stripe_of(key), is_urgent: false, source: None };
            let create_task = |rng: &mut Rng, address, kind| Task::new(scenario, rng, address, kind);
            let (ids, is_accepted) = if rng.bool()
                && let Some(task) = JointTask::new(scenario, rng, address, create_task)
            {
                (task.list_ids(), sender.submit_multi(task.keys, move |states| task.run(states)).is_ok())
            } else {
                let task = create_task(rng, address, TaskKind::Keyed);
                let ids = vec![task.id];
                let result = run_future(sender.submit_async(key, move |state| task.run_keyed(state)), rng.bool());
                (ids, result.is_some_and(|result| result.is_ok()))
            };
            record_joint_acceptance(scenario, &ids, is_accepted);
            accepted_ids.extend(is_accepted.then_some(ids[0]));
        }
        drop(sender);
        for id in accepted_ids.into_iter().take(rng.usize(..8)) {
            let result = if rng.bool() {
                receiver.recv()
            } else {
                run_future(receiver.recv_async(), /* is_awaited */ true).flatten()
            };
            let result = result.expect("each accepted task has a result");
            let is_still_queued = result.as_ref().is_err_and(Error::is_task_queued);
            check_outside_error(scenario, result.as_ref().err().map(Error::kind), LONG_TIMEOUT);
            record_result(scenario, id, result);
            if is_still_queued {
                return;
            }
        }
    }

    fn start_checkpoint(&mut self) {
        let offset = self.scenario.lock_history().record_checkpoint_start();
        let result = self.scenario.create_group().start_checkpoint(offset as u64);
        let mut history = self.scenario.lock_history();
        history.checkpoints[offset].returned_at = history.record_event(format!("checkpoint {offset} has started"));
        match result {
            Ok(reply) => self.checkpoints.push((offset, reply)),
            Err(error) => history.check(error.kind() == ErrorKind::Closed, |_| format!("checkpoint {offset}: {error}")),
        }
    }

    fn finish_checkpoints(&mut self) {
        let stripe_count = self.scenario.settings.iter().map(|settings| settings.stripe_count).sum();
        for (offset, reply) in self.checkpoints.drain(..) {
            let result = reply.wait().map_err(|error| error.kind());
            check_outside_error(&self.scenario, result.err(), LONG_TIMEOUT);
            let mut history = self.scenario.lock_history();
            let ended_by = history.record_event(format!("checkpoint {offset} returns {result:?}"));
            if result.is_ok() {
                history.checkpoints[offset].ended_by = ended_by;
                history.check_checkpoint(offset, stripe_count);
            }
        }
    }

    fn recover(&mut self, executor: usize) {
        let handle = self.scenario.get_handle(executor);
        for (stripe, stats) in handle.stats().stripes.iter().enumerate() {
            // A stripe that is not poisoned may have lost work that fails checkpoints.
            if stats.poisoned.is_some() || self.rng.u8(..4) == 0 {
                {
                    let record = &mut self.scenario.lock_history().executors[executor];
                    record.failure_report_count += 1;
                    record.max_untracked_count += 1;
                }
                let error = handle.recover(stripe, State::repair).err();
                check_outside_error(&self.scenario, error.as_ref().map(Error::kind), LONG_TIMEOUT);
            }
        }
    }

    fn replace_producer(&mut self, executor: usize) {
        let handle = self.scenario.get_handle(executor);
        let connection = &mut self.connections[executor];
        connection.is_producer_urgent = self.rng.u8(..4) == 0;
        connection.producer = if connection.is_producer_urgent { handle.urgent() } else { handle }.producer();
        connection.producer_generation += 1;
    }

    fn quiesce(&mut self) {
        let scenario = &self.scenario;
        let timeout = choose_timeout(&mut self.rng);
        let check_nothing_runs = || {
            let run_count = scenario.lock_history().run_count;
            if !scenario.is_simulated {
                std::thread::sleep(Duration::from_micros(200));
            }
            // A drain or a close ends the quiesce and fires the due timers, so skip the check after either.
            let mut history = scenario.lock_history();
            if history.executors.iter().all(|executor| !executor.is_stopping) {
                history.check_quiescent();
                let is_run_count_unchanged = history.run_count == run_count;
                history.check(is_run_count_unchanged, |_| "a task ran during a quiesce".into());
            }
        };
        let error = scenario.create_group().quiesce(timeout, check_nothing_runs).err();
        check_outside_error(scenario, error.as_ref().map(Error::kind), timeout);
    }

    /// Drains all executors, or aborts or closes one, while the other clients continue.
    fn stop_early(&mut self, executor: usize) {
        let handle = self.scenario.get_handle(executor);
        let call_selector = self.rng.u8(..3);
        {
            let record = &mut self.scenario.lock_history().executors[executor];
            record.is_stopping = true;
            record.is_closed_individually |= call_selector != 0;
            record.is_aborted |= call_selector == 1;
        }
        let stop_result = match call_selector {
            0 => self.scenario.create_group().drain(LONG_TIMEOUT),
            1 => {
                handle.abort();
                handle.wait_terminated(None)
            }
            _ => {
                handle.close();
                handle.wait_terminated(None)
            }
        };
        let submit_result = handle.execute(0, |_| ()).map_err(|rejection| rejection.kind());
        assert_eq!(stop_result, Ok(()));
        assert_eq!(submit_result, Err(ErrorKind::Closed));
    }
}
