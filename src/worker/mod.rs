//! A worker: the loop of one thread, with its time slices, idling and parking.
//!
//! | module | responsibility |
//! | --- | --- |
//! | `stripe_worker`, `idle`, `simulated` | [`StripeWorker`]: the loop when busy, when idle, and in a simulation |
//! | `helper` | [`HelperWorker`]: the loop of a thread that runs only unordered tasks |
//! | `pool_runner` | the code that both share: running unordered tasks, and parking |
//! | `schedule` | what runs next, and for how long |
//! | `spin_policy`, `spin_control`, `wake_margin` | whether to spin or to park, and when to wake for a timer |
//! | `backoff` | consumer backoff behind a producer that submits continuously |

mod backoff;
mod helper;
mod idle;
mod peer_rounds;
mod pool_runner;
mod schedule;
mod simulated;
mod spin_control;
mod spin_policy;
mod stripe_worker;
#[cfg(all(test, not(striped_loom)))]
mod tests;
mod wake_margin;

pub(crate) use helper::HelperWorker;
pub(crate) use pool_runner::PoolRunner;
pub(crate) use stripe_worker::StripeWorker;
