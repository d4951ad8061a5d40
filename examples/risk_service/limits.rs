//! The business logic, which knows nothing of threads: orders, and the limits that they are checked against.

const ACCOUNT_COUNT: u32 = 5000;
const INSTRUMENT_COUNT: u32 = 20;
const ACCOUNT_LIMIT_LOTS: i64 = 150;
const INSTRUMENT_LIMIT_LOTS: i64 = 400;

#[derive(Clone, Copy)]
pub struct Order {
    pub account: u32,
    pub instrument: u32,
    pub lots: i32,
}

impl Order {
    /// Stands in for a gateway: returns the order with the given sequence number.
    pub fn generate(sequence_number: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(sequence_number);
        let account = random.u32(..ACCOUNT_COUNT);
        Self { account, instrument: random.u32(..INSTRUMENT_COUNT), lots: random.i32(-100..=100) }
    }
}

/// The discriminant is the decision's byte in the output file.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Decision {
    Accepted = b'.',
    OverAccountLimit = b'A',
    OverInstrumentLimit = b'I',
}

/// The result depends on every earlier order of the account and of the instrument.
pub fn decide(order: Order, account_position: i64, instrument_position: i64) -> Decision {
    let lots = i64::from(order.lots);
    if (account_position + lots).abs() > ACCOUNT_LIMIT_LOTS {
        Decision::OverAccountLimit
    } else if (instrument_position + lots).abs() > INSTRUMENT_LIMIT_LOTS {
        Decision::OverInstrumentLimit
    } else {
        Decision::Accepted
    }
}
