//! A simulated exchange, which maintains its own books to compute the checksums of its updates.

use crate::book::{Book, Decimal, Level, Message, Update};

/// Each currency pair, and its mid price in hundredths.
const PAIRS: [(&str, u64); 6] = [
    ("XBT/USD", 6_100_000),
    ("ETH/USD", 240_000),
    ("SOL/EUR", 14_000),
    ("XMR/USD", 35_000),
    ("DOT/CHF", 4_200),
    ("LTC/GBP", 9_000),
];

/// The mean of the exponentially distributed gaps between updates.
const MEAN_GAP_SECONDS: f64 = 0.002;

/// Calls `route_update` with each of `update_count` updates. The sequence is the same on every run.
pub fn generate_updates(
    update_count: usize,
    mut route_update: impl FnMut(Update) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut books: [Book; PAIRS.len()] = Default::default();
    let mut timestamp_seconds = 0.0;
    for line_number in 1..=update_count {
        timestamp_seconds -= MEAN_GAP_SECONDS * (1.0 - rng.f64()).ln();
        let pair_index = rng.usize(..PAIRS.len());
        let (pair, mid_price) = PAIRS[pair_index];
        let mut message = Message { depth: 25, line_number, ..Message::default() };
        let price_offset = rng.u64(1..=40);
        let (side, price) = if rng.bool() {
            (&mut message.asks, mid_price + price_offset)
        } else {
            (&mut message.bids, mid_price - price_offset)
        };
        let volume = if rng.u8(..4) == 0 { 0 } else { rng.u64(1..2_000_000_000) };
        side.push(Level { price: Decimal { digits: price, scale: 2 }, volume: Decimal { digits: volume, scale: 8 } });
        books[pair_index].apply_message(&message);
        message.checksum = Some(books[pair_index].compute_checksum());
        route_update(Update { timestamp_seconds, pair: pair.to_owned(), message })?;
    }
    Ok(())
}
