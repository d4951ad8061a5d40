//! Lock-free containers and signals that are independent of tasks and executors.

#![allow(unsafe_code)]

mod doorbell;
mod mailbox;
mod mpmc;
pub(crate) mod oneshot;
pub(crate) mod rendezvous;
pub(crate) mod result_ring;
pub(crate) mod slot;

pub(crate) use doorbell::{Doorbell, ParkMode, Signals};
pub(crate) use mailbox::Mailbox;
pub(crate) use mpmc::Mpmc;
