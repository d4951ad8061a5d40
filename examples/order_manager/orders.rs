//! The order manager: it enforces each account's exposure limit, and times out orders that receive no reply.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use striped_executor::{Context, Handle, Keyed, TimerId};

use crate::gateway::Gateway;

const MAX_EXPOSURE_LOTS: u64 = 100;
const ORDER_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Hash)]
pub struct Order {
    pub id: u64,
    pub account: u64,
    pub symbol: u8,
    pub lots: u64,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Filled,
    OverLimit,
    Refused,
    TimedOut,
}

/// The state of one stripe, which owns a subset of the accounts.
pub struct OrderManager {
    context: Context<OrderManager>,
    gateway: Handle<Gateway>,
    /// The lots in filled and open orders, keyed by account.
    pub exposure: Keyed<u64, u64>,
    /// The timeout timer of each open order, keyed by order ID.
    pub open_orders: Keyed<u64, TimerId>,
    pub outcome_counts: Keyed<Outcome, u64>,
    pub filled_lots: u64,
    /// Triggers an injected fault in the batch-end hook.
    pub needs_compaction: bool,
    /// The running hash of every outcome, in order.
    outcome_hasher: DefaultHasher,
}

impl OrderManager {
    pub fn new(context: Context<Self>, gateway: Handle<Gateway>) -> Self {
        Self {
            context,
            gateway,
            exposure: Keyed::default(),
            open_orders: Keyed::default(),
            outcome_counts: Keyed::default(),
            filled_lots: 0,
            needs_compaction: false,
            outcome_hasher: DefaultHasher::default(),
        }
    }

    pub fn submit_order(&mut self, order: Order) {
        let exposure = self.exposure.entry(order.account).or_default();
        if *exposure + order.lots > MAX_EXPOSURE_LOTS {
            self.record_outcome(order, Outcome::OverLimit, 0);
            return;
        }
        *exposure += order.lots;
        let timeout_timer =
            self.context.after(ORDER_TIMEOUT, move |manager| manager.close_order(order, Outcome::TimedOut, 0));
        self.open_orders.insert(order.id, timeout_timer);
        let reply_handle = self.context.handle();
        if self.gateway.execute(order.symbol, move |gateway| gateway.send_order(order, reply_handle)).is_err() {
            self.close_order(order, Outcome::Refused, 0);
        }
    }

    /// Records the first outcome of `order`, which is either the gateway's reply or the timeout. A fill that arrives
    /// after the timeout still adds to the exposure and to `filled_lots`.
    pub fn close_order(&mut self, order: Order, outcome: Outcome, price: u64) {
        let Some(timeout_timer) = self.open_orders.remove(&order.id) else {
            if outcome == Outcome::Filled {
                *self.exposure.entry(order.account).or_default() += order.lots;
                self.filled_lots += order.lots;
            }
            return;
        };
        self.context.cancel(timeout_timer);
        match outcome {
            Outcome::Filled => self.filled_lots += order.lots,
            _ => *self.exposure.entry(order.account).or_default() -= order.lots,
        }
        self.record_outcome(order, outcome, price);
    }

    fn record_outcome(&mut self, order: Order, outcome: Outcome, price: u64) {
        *self.outcome_counts.entry(outcome).or_default() += 1;
        (order, outcome, price).hash(&mut self.outcome_hasher);
    }

    pub fn compute_digest(&self) -> u64 {
        self.outcome_hasher.finish()
    }
}
