//! Cases in which a stripe must not spin during a live feed. Host load can only make a stripe park more often, so these
//! tests pass under any load.
//!
//! `tests/numa.rs` tests that a stripe does spin on an otherwise idle CPU. The unit tests in `src/stripe/` test feed
//! detection with a manual clock.
#![cfg(target_os = "linux")]

use std::mem::DropGuard;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use striped_executor::placement::{Topology, pin_current_thread};
use striped_executor::{Executor, Idle};

/// Exceeds a stripe's time to park, even under a sanitizer or an emulator, but is short enough to count as a feed.
const TASK_INTERVAL: Duration = Duration::from_millis(if cfg!(striped_instrumented) { 40 } else { 10 });
const TASK_COUNT: u64 = 200;
/// A stripe that spins through a feed parks for at most 20 tasks, until it has recognised the feed.
const MIN_PARKED_COUNT: u64 = 50;

/// Pins the calling thread to one CPU and returns another CPU for the stripe. The guard serializes the tests.
fn reserve_cpu() -> (MutexGuard<'static, ()>, usize) {
    static LOCK: Mutex<()> = Mutex::new(());
    let guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let topology = Topology::of_this_host().unwrap();
    assert!(
        topology.cpu_quota.is_none_or(|quota| quota >= 2.0),
        "two CPUs are required, the quota is {:?}",
        topology.cpu_quota
    );
    let cpus = topology.cpus_where(|cpu| cpu.allowed);
    let [.., producer_cpu, stripe_cpu] = cpus[..] else { panic!("two CPUs are required, found {cpus:?}") };
    pin_current_thread(producer_cpu).unwrap();
    (guard, stripe_cpu)
}

/// Submits one feed, and asserts that the stripe parks between its tasks.
#[track_caller]
fn assert_parks_during_feed(executor: &Executor) {
    for key in 0..TASK_COUNT {
        std::thread::sleep(TASK_INTERVAL);
        // Waiting for the reply prevents a preempted stripe from running several tasks in one wake-up.
        executor.submit(key, |()| ()).unwrap().wait().unwrap();
    }
    let parked_count = executor.stats().total.found_parked;
    assert!(parked_count >= MIN_PARKED_COUNT, "{parked_count} of {TASK_COUNT} tasks found the stripe parked");
}

/// Asserts that a stripe with default settings parks while another thread calls `step` repeatedly on its CPU.
#[track_caller]
fn assert_parks_under_contention(step: fn()) {
    let (_guard, cpu) = reserve_cpu();
    let executor = Executor::builder().cores([cpu]).build().unwrap();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pin_current_thread(cpu).unwrap();
            while !is_done.load(Relaxed) {
                step();
            }
        });
        let _stop_guard = DropGuard::new(&is_done, |is_done| is_done.store(true, Relaxed));
        assert_parks_during_feed(&executor);
    });
}

#[test]
#[ignore = "needs two CPUs"]
fn explicit_spin_duration_is_not_extended_for_a_feed() {
    let (_guard, cpu) = reserve_cpu();
    let idle = Idle::SpinThenPark(Duration::from_micros(50));
    assert_parks_during_feed(&Executor::builder().cores([cpu]).idle(idle).build().unwrap());
}

#[test]
#[ignore = "needs two CPUs"]
fn default_idle_policy_parks_while_a_busy_thread_shares_the_cpu() {
    assert_parks_under_contention(std::hint::spin_loop);
}

#[test]
#[ignore = "needs two CPUs"]
fn default_idle_policy_parks_while_another_thread_often_wakes_on_the_cpu() {
    assert_parks_under_contention(|| std::thread::sleep(Duration::from_millis(1)));
}
