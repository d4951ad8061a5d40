//! The model's multi-key tasks. The history has a record for each stripe of one, as it does for a broadcast.

use std::sync::Arc;

use fastrand::Rng;
use striped_executor::{At, Order, States};

use crate::history::{Acceptance, Address, TaskKind};
use crate::scenario::Scenario;
use crate::tasks::{State, Task, raise_panic, record_acceptance};

pub struct JointTask {
    /// The first and the last are on one stripe.
    pub keys: [At; 3],
    /// One for each stripe, in the order of the keys.
    parts: Vec<Task>,
}

impl JointTask {
    /// Returns `None` if `address` does not support multi-key tasks.
    pub fn new(
        scenario: &Arc<Scenario>,
        rng: &mut Rng,
        address: Address,
        create_task: impl Fn(&mut Rng, Address, TaskKind) -> Task,
    ) -> Option<Self> {
        let settings = &scenario.settings[address.executor];
        if address.is_urgent || settings.order != Order::Submission {
            return None;
        }
        let other_stripe = rng.usize(..settings.stripe_count);
        let mut stripes = vec![address.stripe, other_stripe];
        stripes.dedup();
        let create_part = |stripe| create_task(rng, Address { stripe, ..address }, TaskKind::Keyed);
        let parts = Vec::from_iter(stripes.into_iter().map(create_part));
        for part in &parts {
            scenario.lock_history().tasks[part.id].is_joint = parts.len() > 1;
        }
        Some(Self { keys: [address.stripe, other_stripe, address.stripe].map(At), parts })
    }

    pub fn list_ids(&self) -> Vec<usize> {
        self.parts.iter().map(|part| part.id).collect()
    }

    /// Returns the ID of the first part.
    pub fn run(self, states: &mut States<'_, State>) -> usize {
        let mut must_panic = false;
        for (key_index, part) in self.parts.iter().enumerate() {
            must_panic |= part.run_actions(&mut states[key_index]);
        }
        if must_panic {
            for (key_index, part) in self.parts.iter().enumerate() {
                part.record_panic(&mut states[key_index]);
            }
            raise_panic("planned, in a multi-key task with the states");
        }
        self.parts[0].id
    }
}

pub fn record_joint_acceptance(scenario: &Scenario, ids: &[usize], is_accepted: bool) {
    for &id in ids {
        record_acceptance(scenario, id, if is_accepted { Acceptance::Accepted } else { Acceptance::Rejected });
    }
}
