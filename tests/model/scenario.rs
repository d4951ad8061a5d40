//! The run of one seed: builds the executors, runs the clients, shuts down, and checks the history.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use fastrand::Rng;
use striped_executor::{Executor, Group, Handle, Simulation};

use crate::client::Client;
use crate::history::History;
use crate::settings::Settings;
use crate::tasks::State;

/// The timeout of waits that must not expire. It is longer than the watchdog's.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(600);
const CLIENT_COUNT: usize = 3;
const CALLS_PER_CLIENT: usize = 120;

/// The state shared by the clients and the tasks.
pub struct Scenario {
    pub settings: Vec<Settings>,
    pub is_simulated: bool,
    handles: OnceLock<Vec<Handle<State>>>,
    history: Mutex<History>,
}

impl Scenario {
    /// Locks the history. Do not call the library or drop a task while holding the guard.
    pub fn lock_history(&self) -> MutexGuard<'_, History> {
        self.history.lock().expect("a check has panicked")
    }

    pub fn get_handle(&self, executor: usize) -> &Handle<State> {
        &self.handles.get().expect("the executors are built")[executor]
    }

    pub fn create_group(&self) -> Group {
        (0..self.settings.len()).fold(Group::new(), |group, executor| group.with(self.get_handle(executor)))
    }
}

fn build_executor(scenario: &Arc<Scenario>, executor: usize, simulation: Option<&Simulation>) -> Executor<State> {
    let settings = &scenario.settings[executor];
    let handler_scenario = Arc::clone(scenario);
    let state_scenario = Arc::clone(scenario);
    let on_panic = move |panic: &striped_executor::TaskPanic| {
        let scenario = &handler_scenario;
        scenario.lock_history().check(panic.message.starts_with("planned"), |_| format!("unplanned panic: {panic}"));
        // For an unordered task, the handler runs on a stripe that is not poisoned, or outside any stripe.
        let is_poisoned = || scenario.get_handle(executor).stats().stripes[panic.stripe].poisoned.is_some();
        if scenario.settings[executor].recovers_in_on_panic && panic.message.contains("state") && is_poisoned() {
            let recover_result = scenario.get_handle(executor).recover(panic.stripe, State::repair);
            scenario
                .lock_history()
                .check(recover_result.is_ok(), |_| format!("`recover` in `on_panic`: {recover_result:?}"));
        }
    };
    let mut builder =
        settings.create_builder().simulated(simulation).on_panic(on_panic).on_checkpoint(State::record_checkpoint);
    if settings.has_batch_end_hook {
        builder = builder.on_batch_end(State::commit);
    }
    let builder = builder.name(format!("model{executor}")).on_error(|_| ()).on_starvation(|_| ()).on_recovery(|_| ());
    builder
        .build_with_send_context(move |context| State::new(&state_scenario, executor, context))
        .expect("the settings are valid")
}

fn run_clients(scenario: &Arc<Scenario>, rng: &mut Rng, simulation: Option<&Simulation>) {
    let mut clients = Vec::from_iter((0..CLIENT_COUNT).map(|index| Client::new(scenario, index, rng.fork())));
    let Some(simulation) = simulation else {
        std::thread::scope(|scope| {
            for mut client in clients {
                scope.spawn(move || {
                    for _ in 0..CALLS_PER_CLIENT {
                        client.perform_random_call();
                    }
                });
            }
        });
        return;
    };
    for _ in 0..CLIENT_COUNT * CALLS_PER_CLIENT {
        clients[rng.usize(..CLIENT_COUNT)].perform_random_call();
        if rng.u8(..30) == 0 {
            simulation.advance(Duration::from_micros(rng.u64(..2000)));
        }
    }
}

/// Runs the scenario of `seed` and returns its event trace. Panics if a guarantee is violated.
pub fn run_scenario(seed: u64, simulation: Option<&Simulation>) -> Vec<String> {
    let rng = &mut Rng::with_seed(seed);
    let settings = Vec::from_iter((0..rng.usize(2..=3)).map(|_| Settings::generate(rng)));
    let is_simulated = simulation.is_some();
    let scenario = Arc::new(Scenario { settings, is_simulated, handles: OnceLock::new(), history: Mutex::default() });
    let executors =
        Vec::from_iter((0..scenario.settings.len()).map(|index| build_executor(&scenario, index, simulation)));
    scenario.handles.set(executors.iter().map(Executor::handle).collect()).expect("`handles` is set only once");

    run_clients(&scenario, rng, simulation);

    if rng.bool() {
        scenario.create_group().drain(LONG_TIMEOUT).expect("the group drains");
    }
    let mut outcomes = Vec::new();
    for (index, executor) in executors.into_iter().enumerate() {
        scenario.lock_history().executors[index].is_closed_individually = true;
        let handle = scenario.get_handle(index);
        outcomes.push((executor.shutdown(), handle.stats(), handle.latency()));
    }

    let mut history = scenario.lock_history();
    history.check_order(&scenario.settings);
    history.check_deadline_order();
    for (executor, (report, stats, latency)) in outcomes.iter().enumerate() {
        history.check_nothing_is_lost(executor, &scenario.settings[executor], stats);
        history.check_counters(executor, report, stats, latency);
        history.record_event(format!("{report:?} {stats:?}"));
    }
    let violations = &history.violations[..history.violations.len().min(5)];
    assert!(violations.is_empty(), "{}\n{:?}", violations.join("\n"), scenario.settings);
    std::mem::take(&mut history.trace)
}
