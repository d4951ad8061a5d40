//! Runs the service with four injected faults: a hot account, a slow task kind, a latency spike in a task, and a
//! latency spike in a hook.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use striped_executor::{Executor, Group, Traces, label};

use crate::orders::{Order, OrderManager};

const HOT_ACCOUNT: u64 = 1017;
const SPIKE_DURATION: Duration = Duration::from_millis(2);

fn spin_for(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {}
}

pub fn run_with_faults(trace_directory: &Path) -> Result<()> {
    let compact_if_needed = |manager: &mut OrderManager| {
        if std::mem::take(&mut manager.needs_compaction) {
            spin_for(SPIKE_DURATION);
        }
    };
    let builder = Executor::builder().flight_recorder(trace_directory, SPIKE_DURATION * 3 / 4, Traces::Latest(8));
    let service = crate::build_service(None, None, builder.on_batch_end(compact_if_needed))?;
    println!("look with `stripectl top {}`, and in {}", std::process::id(), trace_directory.display());

    let mut rng = fastrand::Rng::with_seed(1);
    let start = Instant::now();
    for id in (0..).take_while(|_| start.elapsed() < Duration::from_secs(20)) {
        let account = if rng.bool() { HOT_ACCOUNT } else { rng.u64(..1000) };
        let order = Order { id, account, symbol: rng.u8(..4), lots: 1 };
        service.order_manager.execute(account, move |manager| manager.submit_order(order))?;
        match id % 2000 {
            500 => service.order_manager.execute(account, |_| spin_for(SPIKE_DURATION))?,
            1500 => service.order_manager.execute(account, |manager| manager.needs_compaction = true)?,
            _ if id % 50 == 0 => service.order_manager.execute(account, |_| {
                label("margin check");
                spin_for(Duration::from_micros(300));
            })?,
            _ => {}
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    Group::new().with(&service.feed).with(&service.order_manager).with(&service.gateway).drain(crate::DRAIN_TIMEOUT)?;
    println!("{}", service.order_manager.profile());
    Ok(())
}
