//! A trading pipeline in four stages: feed, books, strategy, gateway. An urgent kill switch overtakes the orders that
//! are queued at the gateway, and the gateway records the end-to-end latency.

use std::collections::HashMap;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use striped_executor::{Executor, Handle, Origin, Producer};

const SYMBOLS: [&str; 4] = ["XBT/USD", "ETH/USD", "SOL/EUR", "DOT/CHF"];
const QUOTE_COUNT: u64 = 20_000;
const BURST_QUOTE_COUNT: u64 = 400;
/// The number of price changes for each order that the strategy sends.
const PRICE_CHANGES_PER_ORDER: u64 = 4;

/// Each stage owns a producer for the next stage, so forwarding work costs one ordinary submit.
struct Books {
    prices: HashMap<&'static str, u64>,
    strategy: Producer<Strategy>,
}

struct Strategy {
    price_change_count: u64,
    gateway: Producer<Gateway>,
}

#[derive(Default)]
struct Gateway {
    is_halted: bool,
    buffered_count: u64,
    sent_count: u64,
    blocked_count: u64,
}

impl Books {
    fn on_quote(&mut self, symbol: &'static str, price: u64) {
        let origin = Origin::of_task();
        if self.prices.insert(symbol, price) != Some(price) {
            self.strategy
                .execute(symbol, move |strategy| strategy.on_price_change(origin))
                .expect("the strategy must outlive the books");
        }
    }
}

impl Strategy {
    fn on_price_change(&mut self, origin: Origin) {
        self.price_change_count += 1;
        if self.price_change_count.is_multiple_of(PRICE_CHANGES_PER_ORDER) {
            self.gateway
                .execute("venue", move |gateway| gateway.on_order(origin))
                .expect("the gateway must outlive the strategy");
        }
    }
}

impl Gateway {
    fn on_order(&mut self, origin: Origin) {
        if self.is_halted {
            self.blocked_count += 1;
        } else {
            self.buffered_count += 1;
            origin.record();
        }
    }

    /// Simulates a single write to the venue for a whole batch of orders.
    fn flush_orders(&mut self) {
        self.sent_count += std::mem::take(&mut self.buffered_count);
    }
}

fn main() -> anyhow::Result<()> {
    let gateway = Executor::builder()
        .name("gateway")
        .stripes(1)
        .on_batch_end(Gateway::flush_orders)
        .build_with(|_| Gateway::default())?;
    let gateway_handle: Handle<Gateway> = gateway.handle();
    let strategy = Executor::builder()
        .name("strategy")
        .stripes(1)
        .build_with(move |_| Strategy { price_change_count: 0, gateway: gateway_handle.producer() })?;
    let strategy_handle: Handle<Strategy> = strategy.handle();
    let books = Executor::builder()
        .name("books")
        .stripes(2)
        .build_with(move |_| Books { prices: HashMap::new(), strategy: strategy_handle.producer() })?;

    let mut feed = books.producer();
    let select_symbol = |price: u64| SYMBOLS[price as usize % SYMBOLS.len()];
    for price in 0..QUOTE_COUNT {
        let next_quote_at = Instant::now() + Duration::from_micros(20);
        feed.execute(select_symbol(price), move |books| books.on_quote(select_symbol(price), price))?;
        while Instant::now() < next_quote_at {
            std::thread::yield_now();
        }
    }
    // Flush upstream stages first, so that each stage has received all its tasks before it is flushed.
    books.flush()?;
    strategy.flush()?;
    gateway.flush()?;

    // Block the gateway to simulate a stalled venue, so that a burst of quotes creates a backlog of orders.
    let (resume_sender, resume_receiver) = mpsc::channel::<()>();
    gateway.execute("venue", move |_| _ = resume_receiver.recv())?;
    feed.batch(|batch| {
        (QUOTE_COUNT..QUOTE_COUNT + BURST_QUOTE_COUNT).try_for_each(|price| {
            batch.execute(select_symbol(price), move |books| books.on_quote(select_symbol(price), price))
        })
    })?;
    books.flush()?;
    strategy.flush()?;
    let halt_reply = gateway.urgent().submit("venue", |gateway| gateway.is_halted = true)?;
    drop(resume_sender);
    halt_reply.wait()?;

    println!("books:    {}\nstrategy: {}", books.shutdown(), strategy.shutdown());
    let (sent_count, blocked_count) =
        gateway.submit("venue", |gateway| (gateway.sent_count, gateway.blocked_count))?.wait()?;
    let latency = gateway.latency();
    println!(
        "{sent_count} orders sent; the kill switch stopped {blocked_count} that were queued before it\n\n{latency}"
    );
    let expected_sent_count = QUOTE_COUNT / PRICE_CHANGES_PER_ORDER;
    let expected_blocked_count = BURST_QUOTE_COUNT / PRICE_CHANGES_PER_ORDER;
    ensure!(sent_count == expected_sent_count, "expected {expected_sent_count} sent orders, found {sent_count}");
    ensure!(
        blocked_count == expected_blocked_count,
        "expected {expected_blocked_count} blocked orders, found {blocked_count}"
    );
    let sample_count = latency.end_to_end.len();
    ensure!(sample_count == sent_count, "expected {sent_count} end-to-end latency samples, found {sample_count}");
    Ok(())
}
