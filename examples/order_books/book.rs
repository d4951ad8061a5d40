//! The order book of one currency pair, and its checksum as Kraken defines it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, ensure};

/// A feed message, with its currency pair and timestamp.
pub struct Update {
    /// The time at which the message was received.
    pub timestamp_seconds: f64,
    pub pair: String,
    pub message: Message,
}

#[derive(Clone, Default)]
pub struct Message {
    /// Whether the message replaces the whole book.
    pub is_snapshot: bool,
    pub asks: Vec<Level>,
    pub bids: Vec<Level>,
    /// The number of levels to keep on each side.
    pub depth: usize,
    /// The expected checksum of the book after this message is applied.
    pub checksum: Option<u32>,
    /// The message's line number in the capture file.
    pub line_number: usize,
}

impl Message {
    /// A message that changes no book, for warm-up tasks.
    pub const NO_OP: Self = Self {
        is_snapshot: false,
        asks: Vec::new(),
        bids: Vec::new(),
        depth: usize::MAX,
        checksum: None,
        line_number: 0,
    };
}

#[derive(Clone, Copy)]
pub struct Level {
    pub price: Decimal,
    /// A volume of zero deletes the level.
    pub volume: Decimal,
}

/// A decimal number in the exchange's exact representation.
#[derive(Clone, Copy)]
pub struct Decimal {
    pub digits: u64,
    /// The number of digits after the decimal point.
    pub scale: u32,
}

impl Decimal {
    const MAX_SCALE: u32 = 18;

    /// Returns a key that orders numbers by value, regardless of `scale`.
    fn to_sort_key(self) -> u128 {
        u128::from(self.digits) * 10_u128.pow(Self::MAX_SCALE - self.scale)
    }
}

impl FromStr for Decimal {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (integer_part, fraction) = text.split_once('.').unwrap_or((text, ""));
        ensure!(
            fraction.len() <= Self::MAX_SCALE as usize,
            "{text:?} has more than {} fractional digits",
            Self::MAX_SCALE
        );
        let digits =
            format!("{integer_part}{fraction}").parse().with_context(|| format!("{text:?} is not a decimal number"))?;
        Ok(Self { digits, scale: fraction.len() as u32 })
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let divisor = 10_u64.pow(self.scale);
        let width = self.scale as usize;
        f.pad(&format!("{}.{:0width$}", self.digits / divisor, self.digits % divisor))
    }
}

#[derive(Default)]
pub struct Book {
    asks: BTreeMap<u128, Level>,
    bids: BTreeMap<u128, Level>,
    pub checked_count: u64,
    pub matched_count: u64,
    first_mismatch_line: Option<usize>,
}

impl Book {
    pub fn apply_message(&mut self, message: &Message) {
        for (side, changes) in [(&mut self.asks, &message.asks), (&mut self.bids, &message.bids)] {
            if message.is_snapshot {
                side.clear();
            }
            for &level in changes {
                match level.volume.digits {
                    0 => side.remove(&level.price.to_sort_key()),
                    _ => side.insert(level.price.to_sort_key(), level),
                };
            }
        }
        while self.asks.len() > message.depth {
            self.asks.pop_last();
        }
        while self.bids.len() > message.depth {
            self.bids.pop_first();
        }
        // A no-op computes the checksum too, which keeps that code and the best levels in the cache.
        let checksum = std::hint::black_box(self.compute_checksum());
        if let Some(expected) = message.checksum {
            self.checked_count += 1;
            if checksum == expected {
                self.matched_count += 1;
            } else {
                self.first_mismatch_line.get_or_insert(message.line_number);
            }
        }
    }

    /// Returns the CRC-32 of the digits of the ten best asks, then the ten best bids.
    pub fn compute_checksum(&self) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        let mut buffer = fmt::NumBuffer::new();
        for level in self.asks.values().take(10).chain(self.bids.values().rev().take(10)) {
            crc.update(level.price.digits.format_into(&mut buffer).as_bytes());
            crc.update(level.volume.digits.format_into(&mut buffer).as_bytes());
        }
        crc.finalize()
    }
}

impl fmt::Display for Book {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (side, best_level) in [("bid", self.bids.values().next_back()), ("ask", self.asks.values().next())] {
            match best_level {
                Some(level) => write!(f, "  {side} {:>16} @ {:<14}", level.volume, level.price)?,
                None => write!(f, "  {side} {:<33}", "none")?,
            }
        }
        if let Some(line_number) = self.first_mismatch_line {
            write!(f, "  first mismatch at line {line_number}")?;
        }
        Ok(())
    }
}
