//! A soak test with random panics, stalls, restarts, cycles, async senders, and churn of threads and producers. It runs
//! until both `SOAK_TASKS` and `SOAK_SECONDS` are reached.
//!
//! It checks task order, task counts, and that memory use does not grow.

mod counting_allocator;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use striped_executor::{At, Executor, Group, Handle, PanicPolicy};

const KEY_COUNT: usize = 16;
const SUBMITTER_COUNT: u64 = 3;
/// A tolerance for the lanes of three producers and three threads, each with a lane to both stripes.
const MEMORY_SLACK_BYTES: isize = 8 << 20;

/// What the tasks observed. It is outside the stripes' states so that it survives restarts. All accesses are `Relaxed`,
/// because the executor must provide the ordering.
#[derive(Default)]
struct Observations {
    next_numbers: [CachePadded<AtomicU64>; KEY_COUNT],
    misordered_count: AtomicU64,
    unordered_sum: AtomicU64,
}

static OBSERVATIONS: std::sync::LazyLock<Observations> = std::sync::LazyLock::new(Observations::default);

#[derive(Default)]
struct SubmitTotals {
    task_count: u64,
    panic_count: u64,
    unordered_sum: u64,
}

/// Returns a task that checks its `number` against the order of `key`. A `fault_selector` below 4 makes it panic, and
/// one of 4 makes it stall.
fn create_task(key: usize, number: u64, fault_selector: u32) -> impl FnOnce(&mut Vec<u8>) + Send {
    move |_| {
        if OBSERVATIONS.next_numbers[key].swap(number + 1, Relaxed) != number {
            OBSERVATIONS.misordered_count.fetch_add(1, Relaxed);
        }
        match fault_selector {
            0..4 => std::panic::resume_unwind(Box::new("soak")),
            4 => std::thread::sleep(Duration::from_micros(number % 8000)),
            _ => {}
        }
    }
}

/// Submits a task that submits two more to the other stripe, recursively: `2^(depth + 1) - 1` tasks in total.
fn submit_task_tree(handle: Handle<Vec<u8>>, stripe: usize, depth: u32) {
    let task_handle = handle.clone();
    let submit_children = move |_: &mut Vec<u8>| {
        if depth > 0 {
            for _ in 0..2 {
                submit_task_tree(task_handle.clone(), 1 - stripe, depth - 1);
            }
        }
    };
    handle.execute(At(stripe), submit_children).unwrap();
}

/// Submits 200 random bursts. The submitters alternate on each key, so a key's order spans threads and lanes.
fn submit_random_tasks(handle: &Handle<Vec<u8>>, key_counters: &[Mutex<u64>], seed: u64) -> SubmitTotals {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut producer = handle.producer();
    let mut totals = SubmitTotals::default();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for _ in 0..200 {
        let key = rng.usize(..KEY_COUNT);
        let submit_method = rng.u8(..40);
        let mut key_counter = key_counters[key].lock().unwrap();
        let mut numbers = *key_counter..*key_counter + rng.u64(1..600);
        *key_counter = numbers.end;
        totals.task_count += numbers.end - numbers.start;
        let mut tasks = std::iter::from_fn(|| {
            let number = numbers.next()?;
            let fault_selector = rng.u32(..400_000);
            totals.panic_count += u64::from(fault_selector < 4);
            Some(create_task(key, number, fault_selector))
        });
        match submit_method {
            0..20 => tasks.try_for_each(|task| producer.execute(key, task)).unwrap(),
            20..26 => tasks.try_for_each(|task| handle.execute(key, task)).unwrap(),
            26..30 => tasks.try_for_each(|task| runtime.block_on(handle.execute_async(key, task))).unwrap(),
            _ => producer.batch(|batch| tasks.try_for_each(|task| batch.execute(key, task))).unwrap(),
        }
        drop(key_counter);
        match rng.u8(..40) {
            0..3 => producer = handle.producer(),
            3 => handle.flush().unwrap(),
            4 => {
                handle.urgent().submit(key, |_| ()).unwrap().wait().unwrap();
                totals.task_count += 1;
            }
            5 => {
                let depth = rng.u32(..14);
                submit_task_tree(handle.clone(), key % 2, depth);
                totals.task_count += (2 << depth) - 1;
            }
            6 => {
                runtime.block_on(handle.broadcast_async(|_| ())).unwrap();
                totals.task_count += 2;
            }
            _ => {
                let value = rng.u64(..1000);
                handle.execute_any(move || _ = OBSERVATIONS.unordered_sum.fetch_add(value, Relaxed)).unwrap();
                totals.task_count += 1;
                totals.unordered_sum += value;
            }
        }
    }
    totals
}

#[test]
fn no_task_is_lost_repeated_or_reordered_and_memory_does_not_grow() {
    let read_env_number = |name, default| match std::env::var(name) {
        Ok(text) => text.parse().unwrap_or_else(|_| panic!("{name} must be a non-negative integer, but is {text:?}")),
        Err(_) => default,
    };
    let min_task_count = read_env_number("SOAK_TASKS", 0);
    let duration = Duration::from_secs(read_env_number("SOAK_SECONDS", 2));
    let stall_count = Arc::new(AtomicU64::new(0));
    let handler_stall_count = Arc::clone(&stall_count);
    let executor = Executor::builder()
        .stripes(2)
        .helpers(0..=1)
        .helper_keep_alive(Duration::from_millis(5))
        .panic_policy(PanicPolicy::Restart)
        .starvation_threshold(Duration::from_millis(5))
        .on_starvation(move |_| _ = handler_stall_count.fetch_add(1, Relaxed))
        .on_recovery(|_| ())
        .on_panic(|_| ())
        .build_with(|_| vec![0; 100_000])
        .unwrap();
    let key_counters = [const { Mutex::new(0) }; KEY_COUNT];
    let mut total = SubmitTotals::default();
    let start = Instant::now();
    let baseline_bytes = counting_allocator::get_live_bytes();
    let mut peak_bytes = 0;
    for round in 0.. {
        if round > 0 && start.elapsed() >= duration && executor.stats().total.completed >= min_task_count {
            break;
        }
        std::thread::scope(|scope| {
            let executor = &executor;
            let key_counters = &key_counters;
            let submitters = Vec::from_iter((0..SUBMITTER_COUNT).map(|index| {
                scope.spawn(move || submit_random_tasks(executor, key_counters, round * SUBMITTER_COUNT + index))
            }));
            for submitter in submitters {
                let submitted = submitter.join().unwrap();
                total.task_count += submitted.task_count;
                total.panic_count += submitted.panic_count;
                total.unordered_sum += submitted.unordered_sum;
            }
        });
        Group::new().with(&executor).quiesce(Duration::from_secs(600), || ()).unwrap();
        peak_bytes = peak_bytes.max(counting_allocator::get_live_bytes() - baseline_bytes);
        assert!(peak_bytes < MEMORY_SLACK_BYTES, "memory grew by {peak_bytes} bytes by round {round}");
    }
    let restart_count: u64 = executor.stats().stripes.iter().map(|stripe| stripe.restarts).sum();
    let report = executor.shutdown();
    println!(
        "{report}; {restart_count} restarts, {stall_count:?} stalls, at most {peak_bytes} more bytes, in {:.0?}",
        start.elapsed()
    );
    assert_eq!(report.accepted, total.task_count);
    assert_eq!(report.completed, total.task_count - total.panic_count);
    assert_eq!(report.panicked, total.panic_count);
    assert_eq!(restart_count, total.panic_count);
    assert_eq!(OBSERVATIONS.misordered_count.load(Relaxed), 0);
    assert_eq!(OBSERVATIONS.unordered_sum.load(Relaxed), total.unordered_sum);
    assert_eq!(
        OBSERVATIONS.next_numbers.each_ref().map(|number| number.load(Relaxed)),
        key_counters.map(|number| number.into_inner().unwrap())
    );
}
