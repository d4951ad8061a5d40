//! The data structures behind every wait: the queue of sleeping callers, and the graph that detects deadlocks.

mod graph;
mod queue;

pub(crate) use graph::{BlockerCell, Blockers, GraphWaiter, WaitGraph, WaitKind};
pub(crate) use queue::{WaitQueue, WaitReason, WaitRegistration, WakeSummary};
