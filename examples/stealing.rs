//! Unordered tasks of varying duration, with stealing on and off. One slow task also spawns half of the tasks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::ensure;
use striped_executor::Executor;

const TASK_COUNT: u64 = 200;

/// Returns the elapsed time and the number of stolen tasks.
fn run_tasks(is_stealing: bool) -> anyhow::Result<(Duration, u64)> {
    let executor = Executor::builder().stripes(4).stealing(is_stealing).build()?;
    let sum = Arc::new(AtomicU64::new(0));
    let start = Instant::now();
    let create_task = |number: u64| {
        let sum = Arc::clone(&sum);
        move || {
            std::thread::sleep(Duration::from_micros(200 * (number % 8)));
            // Relaxed: `flush` orders this write before the final read of `sum`.
            sum.fetch_add(number, Relaxed);
        }
    };

    let handle = executor.handle();
    let child_tasks = Vec::from_iter((TASK_COUNT / 2..TASK_COUNT).map(create_task));
    executor.execute_any(move || {
        // The child tasks are pushed onto this thread's local deque.
        for task in child_tasks {
            handle.execute_any(task).expect("the executor rejected a child task");
        }
        std::thread::sleep(Duration::from_millis(30));
    })?;
    for number in 0..TASK_COUNT / 2 {
        executor.execute_any(create_task(number))?;
    }
    // A flush waits for the tasks accepted before it. The first waits for the parent, and the second for its children.
    executor.flush()?;
    executor.flush()?;

    let elapsed = start.elapsed();
    let stats = executor.stats();
    let completed_counts = Vec::from_iter(stats.stripes.iter().map(|stripe| stripe.completed));
    println!(
        "stealing {is_stealing:5}: {elapsed:8.1?}, {:3} stolen, tasks by stripe {completed_counts:?}",
        stats.total.stolen
    );
    ensure!(sum.load(Relaxed) == (0..TASK_COUNT).sum::<u64>(), "a task was lost or ran twice");
    Ok((elapsed, stats.total.stolen))
}

fn main() -> anyhow::Result<()> {
    let (elapsed_when_on, stolen_when_on) = run_tasks(/* is_stealing */ true)?;
    let (elapsed_when_off, stolen_when_off) = run_tasks(/* is_stealing */ false)?;
    println!("stealing made it {:.1}x as fast", elapsed_when_off.as_secs_f64() / elapsed_when_on.as_secs_f64());
    ensure!(stolen_when_on > 0, "no task was stolen with `stealing(true)`");
    ensure!(stolen_when_off == 0, "{stolen_when_off} tasks were stolen with `stealing(false)`");
    Ok(())
}
