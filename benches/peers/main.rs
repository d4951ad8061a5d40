//! Compares this library with its peers on the same workloads, with pinned threads and in interleaved rounds. See
//! docs/benchmarks.md.

mod account;
#[path = "../../examples/order_books/book.rs"]
mod book;
mod book_feed;
mod book_job;
mod breadth;
mod bursts;
#[path = "../../examples/order_books/capture.rs"]
mod capture;
mod features;
mod feeds;
mod headline;
mod overload;
mod pacing;
mod pairs;
mod payloads;
mod replay;
mod rounds;
mod scale;
mod senders;
#[path = "../../examples/order_books/simulation.rs"]
mod simulation;
mod state;
mod time;
mod workload;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// One producer and one stripe, compared with each peer
    Headline,
    /// Latency with the inter-arrival times of recorded and Poisson feeds, and under CPU contention
    Feeds,
    /// The order-book example at the pace of --capture
    Books,
    /// Bursts of short tasks, compared with the least cost of timing them; routing by table
    Bursts,
    /// Two active producers
    Pairs,
    /// Blocked threads, async senders and callers, and a cycle of stages
    Overload,
    /// Updates to many accounts, whose state exceeds the CPU cache
    State,
    /// The slowest insert while a map grows to ten million keys
    Growth,
    /// Conflated quotes, and packets
    Payloads,
    /// Timers, datagrams and simulated time
    Time,
    /// Unordered tasks, replies and the other features
    Features,
    /// Ordered results, multi-key tasks, checkpoints and snapshots
    Replay,
    /// Task sizes, task types, key types, lane counts, parking, observers and order books
    Breadth,
    /// Many concurrent producers and stripes, on up to all cores
    Scale,
}

#[derive(Parser)]
struct Options {
    /// Run only the cases whose names contain one of these filters; a filter that ends in `$` must match a whole name
    filters: Vec<String>,
    /// The suites to run
    #[arg(long, value_enum, value_delimiter = ',', default_value = "headline,features")]
    suite: Vec<Suite>,
    /// The duration of each suite in seconds, after which no new round starts
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// The sender's CPU and the worker's CPU [default: the last two CPUs available to this process]
    #[arg(long, value_delimiter = ',')]
    cpus: Option<Vec<usize>>,
    /// A recording of Kraken's book feed, for the feeds and books suites; see docs/order-books.md
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn matches_filter(case_name: &str, filter: &str) -> bool {
    match filter.strip_suffix('$') {
        Some(exact_name) => case_name == exact_name,
        None => case_name.contains(filter),
    }
}

fn read_capture(path: &Path) -> anyhow::Result<Rc<[book::Update]>> {
    let mut updates = Vec::new();
    let collect_update = |update| {
        updates.push(update);
        Ok(())
    };
    capture::replay_file(path, collect_update).with_context(|| format!("in {}", path.display()))?;
    ensure!(updates.len() > 1, "expected at least 2 updates in {}, found {}", path.display(), updates.len());
    Ok(updates.into())
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    if !options.bench {
        println!("run this with `cargo bench --bench peers`");
        return Ok(());
    }
    let list_available_cpus = || core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect();
    let cpus = options.cpus.unwrap_or_else(list_available_cpus);
    let &[sender_cpu, worker_cpu] = cpus.last_chunk().context("the benchmark needs two CPUs")?;
    striped_peers::pin_current_thread(sender_cpu);
    println!(
        "sender on CPU {sender_cpu}, worker on CPU {worker_cpu}; {:.3} clock ticks per ns",
        *workload::TICKS_PER_NS
    );
    let captured_updates = options.capture.as_deref().map(read_capture).transpose()?;
    let mut has_run_any_case = false;
    for suite in options.suite {
        let (mut cases, targets) = match suite {
            Suite::Headline => (headline::create_cases(sender_cpu), headline::TARGETS),
            Suite::Feeds => (feeds::create_cases(sender_cpu, captured_updates.as_deref()), feeds::TARGETS),
            Suite::Books => {
                let updates = captured_updates.as_ref().context("the books suite needs --capture")?;
                (book_feed::create_cases(updates), book_feed::TARGETS)
            }
            Suite::Bursts => (bursts::create_cases(sender_cpu), bursts::TARGETS),
            // The second sender gets a dedicated CPU if a third CPU is available.
            Suite::Pairs => (pairs::create_cases(cpus[cpus.len().saturating_sub(3)]), pairs::TARGETS),
            Suite::Overload => (overload::create_cases(sender_cpu), overload::TARGETS),
            Suite::State => (state::create_cases(), state::TARGETS),
            Suite::Growth => (state::create_growth_cases(), &[][..]),
            Suite::Payloads => (payloads::create_cases(), payloads::TARGETS),
            Suite::Time => (time::create_cases(), time::TARGETS),
            Suite::Features => (features::create_cases(sender_cpu), features::TARGETS),
            Suite::Replay => (replay::create_cases(sender_cpu), replay::TARGETS),
            Suite::Breadth => (breadth::create_cases(sender_cpu), breadth::TARGETS),
            Suite::Scale => {
                has_run_any_case = true;
                scale::run_suite()?;
                continue;
            }
        };
        if !options.filters.is_empty() {
            cases.retain(|case| options.filters.iter().any(|filter| matches_filter(&case.name, filter)));
        }
        if !cases.is_empty() {
            rounds::compare_cases(&cases, targets, worker_cpu, Duration::from_secs(options.seconds));
            has_run_any_case = true;
        }
    }
    ensure!(has_run_any_case, "no case name matches the filters {:?}", options.filters);
    Ok(())
}
