//! The modules of `executor` that exercise unsafe code the most. The full suite takes minutes to optimise or sanitize.

#[path = "executor/conflation.rs"]
mod conflation;
#[path = "executor/lifecycle.rs"]
mod lifecycle;
#[path = "executor/order.rs"]
mod order;
#[path = "executor/panics.rs"]
mod panics;
#[path = "executor/parking.rs"]
mod parking;
#[allow(dead_code)]
#[path = "executor/support.rs"]
mod support;
#[path = "executor/timers.rs"]
mod timers;
#[path = "executor/updates.rs"]
mod updates;
