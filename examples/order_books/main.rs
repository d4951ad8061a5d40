//! Rebuilds order books from a level-2 feed, and verifies each update's checksum.
//!
//! The feed thread routes each update by its pair. A stripe owns the books of its pairs, so there is no lock, and
//! the checksums only match if every update is applied once, in order.

mod book;
mod capture;
mod pacer;
mod simulation;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use book::{Book, Message, Update};
use clap::Parser;
use pacer::Pacer;
use striped_executor::placement::leave_stripe_cpus;
use striped_executor::{Error, Executor, Idle, Keyed, Producer};

/// Rebuilds order books from a level-2 feed, and verifies each update's checksum
#[derive(Parser)]
struct Options {
    /// A recording of Kraken's book feed; see docs/order-books.md [default: a generated feed]
    capture: Option<PathBuf>,
    /// The number of stripes [default: the number of cores minus one]
    #[arg(long)]
    stripes: Option<usize>,
    /// Reproduce the feed's gaps between updates, to measure latency [default: submit at the maximum rate]
    #[arg(long)]
    paced: bool,
}

/// The state of one stripe: the books of its pairs.
type Books = Keyed<String, Book>;

/// Updates and no-ops must share this code. A copy that was inlined elsewhere would not be kept warm.
#[inline(never)]
fn handle_message(producer: &mut Producer<Books>, pair: &str, message: Message) -> Result<(), Error> {
    Ok(producer.update_str(pair, move |book| book.apply_message(&message))?)
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let mut builder = Executor::builder().name("books");
    if let Some(stripe_count) = options.stripes {
        builder = builder.stripes(stripe_count);
    }
    if options.paced {
        // A stripe whose pairs are rarely updated would park, and no-ops do not wake it.
        builder = builder.idle(Idle::Spin);
    }
    let executor = builder.build_with(|_stripe| Books::new())?;
    leave_stripe_cpus()?;

    let mut producer = executor.producer();
    let mut pacer = options.paced.then(Pacer::default);
    let mut known_pairs = BTreeSet::<String>::new();
    let mut route_update = |update: Update| {
        if let Some(pacer) = &mut pacer {
            // Between updates, a no-op goes to each book in turn.
            let mut pairs = known_pairs.iter().cycle();
            // A rejection would also affect the next update, which reports it.
            let mut send_no_op =
                |producer: &mut Producer<Books>| handle_message(producer, pairs.next()?, Message::NO_OP).ok();
            pacer
                .wait_until_due(update.timestamp_seconds, || _ = producer.keep_warm(&mut send_no_op))
                .with_context(|| format!("line {}", update.message.line_number))?;
        }
        handle_message(&mut producer, &update.pair, update.message)?;
        if pacer.is_some() {
            known_pairs.insert(update.pair);
        }
        Ok(())
    };
    match &options.capture {
        Some(path) => {
            capture::replay_file(path, &mut route_update).with_context(|| format!("in {}", path.display()))?
        }
        None => simulation::generate_updates(if options.paced { 1500 } else { 200_000 }, &mut route_update)?,
    }

    executor.flush()?;
    let latency = executor.latency();
    let parked_percent = 100.0 * executor.stats().total.parked_share();
    let (_, states) = executor.shutdown_with_states();
    let books: BTreeMap<String, Book> = states.into_iter().flatten().flatten().collect();

    let checked_count: u64 = books.values().map(|book| book.checked_count).sum();
    let matched_count: u64 = books.values().map(|book| book.matched_count).sum();
    let best_levels: String =
        books.iter().map(|(pair, book)| format!("{:10}{book}\n", pair.escape_debug().to_string())).collect();
    let summary = format!(
        "{matched_count} of {checked_count} checksums match\n\n{best_levels}\n{latency}\n\
         {parked_percent:.1}% of updates found their stripe parked\n"
    );
    std::io::stdout().write_all(summary.as_bytes())?;
    ensure!(
        checked_count > 0,
        "the feed has no checksums to verify: it must have book updates, in lines that end in LF or CRLF"
    );
    ensure!(
        matched_count == checked_count,
        "{} checksums do not match: an update is missing or out of order",
        checked_count - matched_count
    );
    Ok(())
}
