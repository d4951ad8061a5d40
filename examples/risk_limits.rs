//! Pre-trade risk limits for a million accounts, under Zipf traffic, checked against a single-threaded model.
//!
//! The accounts far exceed the CPU cache. Each stripe's state implements `LookAhead`, so that a stripe with a backlog
//! prefetches the accounts of queued orders while it processes earlier orders.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::ensure;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;
use striped_executor::placement::leave_stripe_cpus;
use striped_executor::{Ahead, Executor, Hop, Keyed, LookAhead};

const ACCOUNT_COUNT: u64 = 1_000_000;
/// A debug build uses fewer orders.
const ORDER_COUNT: usize = if cfg!(debug_assertions) { 200_000 } else { 10_000_000 };

#[derive(Clone, Copy, Debug, PartialEq)]
struct Account {
    limit: i64,
    position: i64,
    turnover: i64,
}

impl Account {
    fn new(id: &u64) -> Self {
        Self { limit: 100 + (id % 400) as i64, position: 0, turnover: 0 }
    }

    /// Applies an order of `lots` and returns `true`, unless the position would exceed `limit`. The result depends on
    /// all earlier orders.
    fn try_apply_order(&mut self, lots: i64) -> bool {
        let is_within_limit = (self.position + lots).abs() <= self.limit;
        if is_within_limit {
            self.position += lots;
            self.turnover += lots.abs();
        }
        is_within_limit
    }
}

/// The state of one stripe.
struct RiskState {
    accounts: Keyed<u64, Account>,
    rejected_count: usize,
}

impl LookAhead<u64> for RiskState {
    fn look_ahead(&self, id: &u64, hop: Hop) -> bool {
        self.accounts.look_ahead(id, hop)
    }
}

impl RiskState {
    fn check_order(&mut self, id: u64, lots: i64) {
        let account = self.accounts.entry(id).or_insert_with_key(Account::new);
        let is_accepted = account.try_apply_order(lots);
        self.rejected_count += usize::from(!is_accepted);
    }
}

fn main() -> anyhow::Result<()> {
    let mut rng = SmallRng::seed_from_u64(1);
    let popularity = Zipf::new(ACCOUNT_COUNT as f64, 1.0)?;
    let orders =
        Vec::from_iter((0..ORDER_COUNT).map(|_| (rng.sample(popularity) as u64, rng.random_range(-150..=150))));

    let executor =
        Executor::builder().name("risk").build_with(|_| RiskState { accounts: Keyed::new(), rejected_count: 0 })?;
    leave_stripe_cpus()?;
    let accounts_per_stripe = ACCOUNT_COUNT as usize / executor.stripe_count();
    executor.broadcast(move |state| state.accounts.reserve(accounts_per_stripe)).wait()?;

    let mut producer = executor.producer();
    let start = Instant::now();
    for &(id, lots) in &orders {
        producer.update_with(id, move |state, id| state.check_order(id, lots))?;
    }
    let busiest_account = producer.submit(Ahead(1), |state| state.accounts[&1])?.wait()?;
    executor.flush()?;
    let millions_per_second = ORDER_COUNT as f64 / start.elapsed().as_secs_f64() / 1e6;
    let (_, states) = executor.shutdown_with_states();
    let states = Vec::from_iter(states.into_iter().flatten());
    let rejected_count: usize = states.iter().map(|state| state.rejected_count).sum();
    let accounts = HashMap::<_, _>::from_iter(states.into_iter().flat_map(|state| state.accounts));

    let mut expected_accounts = HashMap::new();
    let mut expected_rejected_count = 0;
    for &(id, lots) in &orders {
        let account = expected_accounts.entry(id).or_insert_with_key(Account::new);
        if !account.try_apply_order(lots) {
            expected_rejected_count += 1;
        }
    }
    ensure!(
        rejected_count == expected_rejected_count,
        "the stripes rejected {rejected_count} orders, but the model rejected {expected_rejected_count}"
    );
    ensure!(accounts == expected_accounts, "the stripes' accounts differ from the model's");
    println!(
        "{ORDER_COUNT} orders for {} accounts, {millions_per_second:.1} million a second; \
         {rejected_count} refused, as in the model",
        accounts.len()
    );
    println!("the busiest: {busiest_account:?}");
    Ok(())
}
