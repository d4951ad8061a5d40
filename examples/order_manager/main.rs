//! A trading service in three stages, run live and then as a backtest, with the same stages and connections.
//!
//! ```text
//! UDP --> feed --latest quotes--> gateway <--orders and replies--> order manager <-- clients
//! ```
//!
//! With `--faults DIRECTORY` it runs for 20 seconds with injected faults, which appear in `stripectl top` and in the
//! traces that are written to `DIRECTORY`.

mod faults;
mod feed;
mod gateway;
mod orders;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::UdpSocket;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use feed::Feed;
use gateway::Gateway;
use orders::{Order, OrderManager, Outcome};
use striped_executor::{Builder, Executor, Group, Simulation};

const ORDER_COUNT: u64 = 1000;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

struct Service {
    feed: Executor<Feed>,
    order_manager: Executor<OrderManager>,
    gateway: Executor<Gateway>,
}

fn build_service(
    simulation: Option<&Simulation>,
    socket: Option<Arc<UdpSocket>>,
    order_manager_builder: Builder<OrderManager>,
) -> Result<Service> {
    let gateway = Executor::builder()
        .name("gateway")
        .publish()
        .stripes(1)
        .simulated(simulation)
        .build_with_context(Gateway::new)?;
    let gateway_handle = gateway.handle();
    let order_manager = order_manager_builder
        .name("orders")
        .publish()
        .stripes(2)
        .simulated(simulation)
        .build_with_context(move |context| OrderManager::new(context, gateway_handle.clone()))?;
    let gateway_handle = gateway.handle();
    let feed = Executor::builder()
        .name("feed")
        .stripes(1)
        .simulated(simulation)
        .build_with_context(move |context| Feed::new(&context, &gateway_handle, socket.clone()))?;
    Ok(Service { feed, order_manager, gateway })
}

/// Returns the number of open orders and the count of each outcome. An operator's console would call this from its
/// async runtime.
async fn get_status(order_manager: &Executor<OrderManager>) -> Result<(usize, BTreeMap<Outcome, u64>)> {
    let stripe_statuses =
        order_manager.broadcast_async(|manager| (manager.open_orders.len(), manager.outcome_counts.clone())).await?;
    let mut open_count = 0;
    let mut outcome_counts = BTreeMap::new();
    for (stripe_open_count, stripe_outcome_counts) in stripe_statuses {
        open_count += stripe_open_count;
        for (outcome, count) in stripe_outcome_counts {
            *outcome_counts.entry(outcome).or_default() += count;
        }
    }
    Ok((open_count, outcome_counts))
}

/// Runs a trading session, and triggers the kill switch after 90% of the orders. Returns the digest of the session.
fn run_session(service: &Service, send_quote: impl Fn(&[u8]) -> Result<()>, sleep: impl Fn(Duration)) -> Result<u64> {
    let Service { feed, order_manager, gateway } = service;
    let mut rng = fastrand::Rng::with_seed(1);
    let console_runtime = tokio::runtime::Builder::new_current_thread().build()?;
    for id in 0..ORDER_COUNT {
        for _ in 0..5 {
            send_quote(&feed::encode_quote(rng.u8(..4), rng.u64(9900..10_100)))?;
        }
        let order = Order { id, account: rng.u64(..40), symbol: rng.u8(..4), lots: rng.u64(1..10) };
        order_manager.execute(order.account, move |manager| manager.submit_order(order))?;
        if id == ORDER_COUNT * 9 / 10 {
            gateway.urgent().broadcast(|gateway| gateway.is_halted = true).wait()?;
        }
        sleep(Duration::from_micros(200));
    }
    let outcome_counts = loop {
        let (open_count, outcome_counts) = console_runtime.block_on(get_status(order_manager))?;
        if open_count == 0 {
            break outcome_counts;
        }
        sleep(Duration::from_millis(10));
    };
    let stripe_results = order_manager
        .broadcast(|manager| {
            let is_consistent = manager.exposure.values().sum::<u64>() == manager.filled_lots;
            (is_consistent, manager.compute_digest())
        })
        .wait()?;
    let heartbeat_count = gateway.submit(0, |gateway| gateway.heartbeat_count)?.wait()?;
    Group::new().with(feed).with(order_manager).with(gateway).drain(DRAIN_TIMEOUT)?;

    let conflated_count = gateway.stats().total.conflated;
    println!("  {outcome_counts:?}\n  {heartbeat_count} heartbeats; {conflated_count} quotes conflated");
    let total_outcome_count: u64 = outcome_counts.values().sum();
    ensure!(total_outcome_count == ORDER_COUNT, "expected {ORDER_COUNT} outcomes, found {total_outcome_count}");
    ensure!(
        stripe_results.iter().all(|&(is_consistent, _)| is_consistent),
        "a stripe's total `exposure` differs from its `filled_lots`"
    );
    let mut hasher = DefaultHasher::new();
    (stripe_results, heartbeat_count).hash(&mut hasher);
    Ok(hasher.finish())
}

fn run_live() -> Result<()> {
    let feed_socket = UdpSocket::bind("127.0.0.1:0")?;
    let exchange_socket = UdpSocket::bind("127.0.0.1:0")?;
    feed_socket.set_nonblocking(true)?;
    exchange_socket.connect(feed_socket.local_addr()?)?;
    let service = build_service(None, Some(feed_socket.into()), Executor::builder())?;
    let send_quote = |packet: &[u8]| {
        exchange_socket.send(packet)?;
        Ok(())
    };
    run_session(&service, send_quote, std::thread::sleep)?;
    println!("{} datagrams\n{}", service.feed.stats().total.polls, service.gateway.latency());
    Ok(())
}

/// Runs a session in simulated time, and returns its digest.
fn run_backtest() -> Result<u64> {
    let simulation = Simulation::new();
    let service = build_service(Some(&simulation), None, Executor::builder())?;
    let send_quote = |packet: &[u8]| Ok(service.feed.execute_with_bytes(0, packet, Feed::on_packet)?);
    run_session(&service, send_quote, |duration| simulation.advance(duration))
}

fn main() -> Result<()> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => {}
        [flag, directory] if flag == "--faults" => return faults::run_with_faults(directory.as_ref()),
        _ => anyhow::bail!("usage: order_manager [--faults DIRECTORY]"),
    }
    println!("live:");
    run_live()?;
    println!("\nbacktest, twice:");
    let first_digest = run_backtest()?;
    let second_digest = run_backtest()?;
    ensure!(
        first_digest == second_digest,
        "the backtest is not deterministic: its digests are {first_digest:016x} and {second_digest:016x}"
    );
    println!("digest {first_digest:016x}");
    Ok(())
}
