//! A pre-trade risk service that gives a single thread's decisions on any number of stripes, and through a crash.
//!
//! Each order is journaled, and then checked against its account's and its instrument's limits in one multi-key task.
//! The decisions are written in the order of the input. At each checkpoint the stripes take snapshots, which another thread
//! saves. After a crash, the service loads the latest snapshot and replays the rest of the journal.

mod limits;
mod storage;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use clap::Parser;
use limits::{Decision, Order};
use storage::{Journal, StripeSnapshot};
use striped_executor::{Executor, Keyed, OrderedReceiver, OrderedSender, Reply, States};

/// The number of orders that share one write to the journal.
const JOURNAL_BATCH_ORDERS: u64 = 500;
const ORDERS_PER_SNAPSHOT: u64 = 3000;

#[derive(Parser)]
struct Options {
    /// The directory of the journal, the decisions and the snapshot [default: a temporary one]
    directory: Option<PathBuf>,
    /// It may differ from that of the previous run
    #[arg(long, default_value_t = 2)]
    stripes: usize,
    /// Stop once the journal has this many orders
    #[arg(long, default_value_t = 10_000)]
    orders: u64,
}

/// The state of one stripe.
#[derive(Default)]
struct Positions {
    accounts: Keyed<u32, i64>,
    instruments: Keyed<u32, i64>,
}

/// `states[0]` has the order's account, and `states[1]` its instrument.
fn check_order(states: &mut States<'_, Positions>, order: Order) -> Decision {
    let account_position = states[0].accounts.get(&order.account).copied().unwrap_or(0);
    let instrument_position = states[1].instruments.get(&order.instrument).copied().unwrap_or(0);
    let decision = limits::decide(order, account_position, instrument_position);
    if decision == Decision::Accepted {
        states[0].accounts.insert(order.account, account_position + i64::from(order.lots));
        states[1].instruments.insert(order.instrument, instrument_position + i64::from(order.lots));
    }
    decision
}

/// Loads the latest snapshot, and returns the number of orders that it includes.
fn restore_positions(executor: &Executor<Positions>, directory: &Path) -> anyhow::Result<u64> {
    let (offset, stripes) = storage::load_snapshot(directory)?;
    for (accounts, instruments) in stripes {
        for (account, position) in accounts {
            executor.execute(account, move |state| _ = state.accounts.insert(account, position))?;
        }
        for (instrument, position) in instruments {
            executor.execute(instrument, move |state| _ = state.instruments.insert(instrument, position))?;
        }
    }
    Ok(offset)
}

/// Replays the journal from `offset`, and then handles new orders until the journal has `order_count`.
fn submit_orders(
    executor: &Executor<Positions>,
    mut sender: OrderedSender<Positions, Decision>,
    checkpoint_sender: mpsc::Sender<Reply<u64>>,
    directory: &Path,
    mut offset: u64,
    order_count: u64,
) -> anyhow::Result<()> {
    let mut journal = Journal::open(directory)?;
    let mut orders = journal.read_from(offset)?;
    loop {
        for order in orders {
            sender.submit_multi([order.account, order.instrument], move |states| check_order(states, order))?;
            offset += 1;
            if offset.is_multiple_of(ORDERS_PER_SNAPSHOT) {
                checkpoint_sender.send(executor.start_checkpoint(offset)?)?;
            }
        }
        if offset >= order_count {
            return Ok(());
        }
        orders = (offset..order_count.min(offset + JOURNAL_BATCH_ORDERS)).map(Order::generate).collect();
        journal.append(&orders)?;
    }
}

/// Writes the decisions from `offset` on. It saves a snapshot once the decisions before it are durable.
fn publish_decisions(
    mut receiver: OrderedReceiver<Decision>,
    checkpoints: mpsc::Receiver<Reply<u64>>,
    take_snapshots: impl Fn() -> Vec<StripeSnapshot>,
    directory: &Path,
    mut offset: u64,
) -> anyhow::Result<()> {
    let mut decisions = storage::open_decisions(directory, offset)?;
    while let Some(decision) = receiver.recv() {
        decisions.write_all(&[decision? as u8])?;
        offset += 1;
        if offset.is_multiple_of(ORDERS_PER_SNAPSHOT) {
            decisions.flush()?;
            decisions.get_ref().sync_data()?;
            let checkpoint_offset = checkpoints.recv()?.wait()?;
            storage::save_snapshot(directory, checkpoint_offset, &take_snapshots())?;
        }
    }
    Ok(decisions.flush()?)
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let temporary_directory = tempfile::tempdir()?;
    let directory = options.directory.as_deref().unwrap_or(temporary_directory.path());
    std::fs::create_dir_all(directory)?;

    let (snapshot_sender, snapshots) = mpsc::channel();
    let executor = Executor::builder::<Positions>()
        .name("risk")
        .stripes(options.stripes)
        .on_checkpoint(move |state, _| {
            snapshot_sender.send((state.accounts.take_snapshot(), state.instruments.take_snapshot()))
        })
        .build_with(|_| Positions::default())?;
    let offset = restore_positions(&executor, directory)?;
    println!("resuming after order {offset}");

    let (sender, receiver) = executor.create_ordered_channel();
    let (checkpoint_sender, checkpoints) = mpsc::channel();
    // All the hooks of one checkpoint precede those of the next.
    let take_snapshots = move || snapshots.iter().take(options.stripes).collect();
    std::thread::scope(|scope| {
        let publisher = scope.spawn(|| publish_decisions(receiver, checkpoints, take_snapshots, directory, offset));
        let outcome = submit_orders(&executor, sender, checkpoint_sender, directory, offset, options.orders);
        // If the publisher has failed, that is the cause of any error in submitting.
        publisher.join().expect("the publisher panicked").and(outcome)
    })?;

    let decisions = std::fs::read(directory.join("decisions"))?;
    println!("{} decisions, digest {:08x}", decisions.len(), crc32fast::hash(&decisions));
    Ok(())
}
