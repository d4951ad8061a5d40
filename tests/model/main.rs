//! A randomised model of the whole library: several clients call two or three executors, whose tasks also submit.
//!
//! A seed determines the settings and every call. The [`history`] records which tasks were accepted and which ran, and
//! checks the guarantees. `MODEL_SEEDS=0..2000` selects the seeds. A simulated run is exactly reproducible from its
//! seed; on real threads, only the sequence of calls is.

mod checkpoints;
mod client;
mod history;
mod joint_tasks;
mod replay;
mod scenario;
mod settings;
mod submits;
mod tasks;

use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use striped_executor::Simulation;

const DEFAULT_SEEDS: Range<u64> = 0..if cfg!(striped_instrumented) { 15 } else { 60 };
/// A timeout that expires only if a run hangs.
const SEED_TIMEOUT: Duration = Duration::from_secs(120);

fn get_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("MODEL_SEEDS") else { return DEFAULT_SEEDS };
    let parse = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
    match text.split_once("..").and_then(parse) {
        Some(seeds) if !seeds.is_empty() => seeds,
        _ => panic!("MODEL_SEEDS must be a non-empty range such as 0..2000, but is {text:?}"),
    }
}

/// Runs `check` on a new thread. Panics with a message that names `seed` if it panics or exceeds `SEED_TIMEOUT`.
fn run_with_watchdog<T: Send + 'static>(seed: u64, check: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(check()));
    let replay_hint = format!("replay it with MODEL_SEEDS={seed}..{}", seed + 1);
    match receiver.recv_timeout(SEED_TIMEOUT) {
        Ok(result) => result,
        Err(RecvTimeoutError::Timeout) => panic!("seed {seed} timed out after {SEED_TIMEOUT:?}; {replay_hint}"),
        Err(RecvTimeoutError::Disconnected) => panic!("seed {seed} failed; {replay_hint}"),
    }
}

#[test]
fn guarantees_hold_on_real_threads() {
    for seed in get_seeds() {
        run_with_watchdog(seed, move || scenario::run_scenario(seed, None));
    }
}

#[test]
fn guarantees_hold_in_a_simulation_and_each_seed_is_reproducible() {
    for seed in get_seeds() {
        run_with_watchdog(seed, move || {
            let simulate = || {
                let simulation = if seed % 8 == 0 { Simulation::new() } else { Simulation::seeded(seed) };
                scenario::run_scenario(seed, Some(&simulation))
            };
            // The second run has different addresses, and its thread has already run a simulation.
            let first = simulate();
            let second = simulate();
            let difference = first.iter().zip(&second).find(|(first, second)| first != second);
            assert_eq!(difference, None, "the two runs differ");
            assert_eq!(first.len(), second.len(), "the two runs differ");
        });
    }
}

#[test]
fn one_input_gives_the_result_of_a_single_thread() {
    for seed in get_seeds() {
        run_with_watchdog(seed, move || {
            replay::check_replay(seed, None);
            replay::check_replay(seed, Some(&Simulation::seeded(seed)));
        });
    }
}
