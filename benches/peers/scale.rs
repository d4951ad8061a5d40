//! Scalability on a large host: equal numbers of producers and stripes, on up to all cores. Each producer sends to
//! every stripe.

use std::sync::Barrier;
use std::time::Instant;

use striped_executor::placement::{Request, Topology};
use striped_executor::{Executor, Order, Timing};

const TASKS_PER_PRODUCER: u64 = 10_000_000;

/// Returns the total rate, in millions of tasks per second, of `pair_count` producers and `pair_count` stripes.
fn measure_total_rate(pair_count: usize, timing: Timing, order: Order) -> anyhow::Result<f64> {
    let executor = Executor::builder()
        .stripes(pair_count)
        .producers(pair_count)
        .timing(timing)
        .order(order)
        .build_with(|_| 0_u64)?;
    let start_barrier = Barrier::new(pair_count + 1);
    let run_producer = |producer_index| {
        let pin_result = executor.pin_producer(producer_index);
        let mut producer = executor.producer();
        start_barrier.wait();
        pin_result?;
        for key in 0..TASKS_PER_PRODUCER {
            producer.execute(key, move |sum| *sum = sum.wrapping_add(key))?;
        }
        anyhow::Ok(())
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..pair_count).map(|index| scope.spawn(move || run_producer(index))));
        start_barrier.wait();
        let start = Instant::now();
        for thread in threads {
            thread.join().expect("a producer thread panicked")?;
        }
        executor.flush()?;
        Ok((TASKS_PER_PRODUCER * pair_count as u64) as f64 / start.elapsed().as_secs_f64() / 1e6)
    })
}

pub fn run_suite() -> anyhow::Result<()> {
    let topology = Topology::of_this_host()?;
    let has_enough_cpus = |&pair_count: &usize| {
        topology.plan(&Request { stripes: pair_count, producers: pair_count, ..Request::default() }).is_ok()
    };
    let max_pair_count = (1..).take_while(has_enough_cpus).last().unwrap_or(1);
    let powers_of_two = (0..).map(|exponent| 1 << exponent).take_while(|&pair_count| pair_count < max_pair_count);
    println!("\nstripes and producers   default M tasks/s   lean M tasks/s");
    for pair_count in powers_of_two.chain([max_pair_count]) {
        let default_rate = measure_total_rate(pair_count, Timing::Every, Order::Submission)?;
        let lean_rate = measure_total_rate(pair_count, Timing::Off, Order::PerProducer)?;
        println!("{pair_count:21} {default_rate:19.1} {lean_rate:16.1}");
    }
    Ok(())
}
