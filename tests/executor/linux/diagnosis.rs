use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use striped_executor::{Cause, Executor, Placement};

use super::*;
use crate::alarms::create_monitored_builder;
use crate::support::*;

/// Creates busy loops that run until this value is dropped.
#[derive(Default)]
pub struct BusyLoops(Arc<AtomicBool>);

impl BusyLoops {
    pub fn create_loop(&self) -> impl FnOnce() + Send + use<> {
        let should_stop = Arc::clone(&self.0);
        move || compute_until(&should_stop)
    }
}

#[inline(never)]
fn compute_until(should_stop: &AtomicBool) {
    while !should_stop.load(SeqCst) {}
}

impl Drop for BusyLoops {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn detect_cause(executor: &Executor) -> Option<Cause> {
    executor.detect_starvation().pop().map(|alarm| alarm.cause)
}

#[test]
fn sleeping_task_is_diagnosed_as_blocked() {
    let executor = create_monitored_builder(1, ms(30)).0.build().unwrap();
    let _blocker = block_stripe(&executor, 0);
    wait_until("the cause is `Blocked`", || matches!(detect_cause(&executor), Some(Cause::Blocked { .. })));
}

#[test]
fn busy_task_is_diagnosed_as_computing_or_kept_off_cpu_from_kernel_statistics() {
    let cpu = get_affinity(0)[0];
    let executor = create_monitored_builder(1, ms(100)).0.cores([cpu]).build().unwrap();
    let busy_loops = BusyLoops::default();
    let busy_loop = busy_loops.create_loop();
    executor.execute(0, |()| busy_loop()).unwrap();
    // Which of the two applies depends on the host's load. The cause is never `Blocked`.
    wait_until("the cause is `Computing` or `KeptOffCpu`", || {
        matches!(detect_cause(&executor), Some(Cause::Computing | Cause::KeptOffCpu { cpu_percent: 1..70 }))
    });
    for competing_loop in [busy_loops.create_loop(), busy_loops.create_loop()] {
        std::thread::spawn(move || {
            set_affinity(0, &[cpu]);
            competing_loop();
        });
    }
    wait_until("the cause is `KeptOffCpu`", || {
        matches!(detect_cause(&executor), Some(Cause::KeptOffCpu { cpu_percent: ..50 }))
    });
}

#[test]
#[ignore = "needs two CPUs"]
fn changed_affinity_mask_raises_one_alarm_and_restoring_it_one_recovery() {
    run_in_child(|| {
        let allowed_cpus = get_affinity(0);
        let (builder, alarms, recoveries) = create_monitored_builder(1, TEST_TIMEOUT);
        let executor = builder.cores([allowed_cpus[0]]).build().unwrap();
        let stripe_thread_id = executor.submit(0, |()| get_thread_id()).unwrap().wait().unwrap();
        set_affinity(stripe_thread_id, &Vec::from_iter(0..64.max(allowed_cpus[0] + 1)));
        let cpus = get_affinity(stripe_thread_id);
        assert!(cpus.len() > 1, "two CPUs are required, found {cpus:?}");
        let alarm = alarms.wait_for_entries(1).remove(0);
        assert_eq!(alarm.cause, Cause::PinDrifted { cpus }, "{alarm}");
        assert!(alarm.to_string().contains("affinity has changed"), "{alarm}");
        let stats = executor.stats().stripes.remove(0);
        assert_eq!(stats.cpu, None);
        assert_eq!(stats.placement, Placement::Drifted);
        set_affinity(stripe_thread_id, &[allowed_cpus[0]]);
        recoveries.wait_for_entries(1);
        assert_eq!(alarms.len(), 1);
        assert_eq!(executor.stats().stripes[0].cpu, Some(allowed_cpus[0]));
    });
}

#[test]
fn time_under_sigstop_raises_no_alarm() {
    run_in_child(|| {
        let (builder, alarms, _) = create_monitored_builder(1, ms(1000));
        let executor = builder.build().unwrap();
        let blocker = block_stripe(&executor, 0);
        let process_id = std::process::id();
        let script = format!("kill -STOP {process_id}; sleep 2; kill -CONT {process_id}");
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
        assert!(executor.detect_starvation().is_empty());
        std::thread::sleep(ms(150));
        drop(blocker);
        shutdown_and_verify(executor);
        assert_eq!(alarms.len(), 0);
    });
}
