//! The gateway to a simulated venue, which fills orders at the latest quote and drops one order in twenty.

use std::time::Duration;

use striped_executor::{Context, Handle, Keyed};

use crate::orders::{Order, OrderManager, Outcome};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(20);
const ROUND_TRIP_TIME: Duration = Duration::from_micros(300);

pub struct Gateway {
    context: Context<Gateway>,
    pub prices: Keyed<u8, u64>,
    pub heartbeat_count: u64,
    pub is_halted: bool,
}

impl Gateway {
    pub fn new(context: Context<Self>) -> Self {
        context.every(HEARTBEAT_INTERVAL, |gateway| gateway.heartbeat_count += 1);
        Self { context, prices: Keyed::new(), heartbeat_count: 0, is_halted: false }
    }

    pub fn send_order(&mut self, order: Order, order_manager: Handle<OrderManager>) {
        // The reply is discarded if the order manager has shut down.
        let send_reply = move |outcome, price| {
            _ = order_manager.execute(order.account, move |manager| manager.close_order(order, outcome, price));
        };
        if self.is_halted || !self.prices.contains_key(&order.symbol) {
            send_reply(Outcome::Refused, 0);
        } else if order.id % 20 != 13 {
            self.context
                .after(ROUND_TRIP_TIME, move |gateway| send_reply(Outcome::Filled, gateway.prices[&order.symbol]));
        }
    }
}
