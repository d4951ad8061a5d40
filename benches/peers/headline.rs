//! One producer and one stripe, compared with each peer.

use striped_peers as peers;

use crate::rounds::Bound::{AtLeast, AtMost};
use crate::rounds::{Case, Target};
use crate::senders::{self, configure_default, configure_lean};
use crate::workload::{measure_rate, measure_sender};

pub fn create_cases(sender_cpu: usize) -> Vec<Case> {
    vec![
        Case::new("tokio spawn", |cpu| measure_sender(peers::start_tokio(cpu))),
        Case::new("rayon spawn_fifo", |cpu| measure_sender(peers::start_rayon(cpu, /* is_fifo */ true))),
        Case::new("crossbeam, spinning", |cpu| {
            measure_sender(peers::start_crossbeam(cpu, /* is_spinning */ true))
        }),
        Case::new("rtrb, boxed", |cpu| measure_sender(peers::start_boxed_rtrb(cpu))),
        Case::new("disruptor, multi-producer", |cpu| measure_sender(peers::start_multi_producer_disruptor(cpu))),
        Case::new("disruptor", |cpu| measure_sender(peers::start_disruptor(cpu))),
        Case::new("disruptor, tuned short", |cpu| measure_sender(peers::start_tuned_disruptor(cpu, 8))),
        Case::new("disruptor, tuned long", |cpu| measure_sender(peers::start_tuned_disruptor(cpu, 32))),
        Case::new("one-line floor", |cpu| measure_sender(peers::start_lower_bound_ring(cpu))),
        Case::new("default", |cpu| measure_sender(senders::create_producer_sender(configure_default(cpu)))),
        Case::new("default, handle", |cpu| measure_sender(senders::create_handle_sender(configure_default(cpu)))),
        Case::new("default, one of several", move |cpu| {
            measure_sender(senders::create_general_sender(configure_default, sender_cpu, cpu))
        }),
        #[cfg(feature = "recorder")]
        Case::new("default, flight recorder", |cpu| {
            measure_sender(senders::create_producer_sender(senders::configure_flight_recorder(cpu)))
        }),
        Case::new("lean", |cpu| measure_sender(senders::create_producer_sender(configure_lean(cpu)))),
        Case::new("lean, handle", |cpu| measure_sender(senders::create_handle_sender(configure_lean(cpu)))),
        Case::new("lean, one of several", move |cpu| {
            measure_sender(senders::create_general_sender(configure_lean, sender_cpu, cpu))
        }),
        Case::new("disruptor, batches of 32", |cpu| {
            vec![("M tasks/s", measure_rate(&mut peers::start_batched_disruptor(cpu), 32))]
        }),
        Case::new("default, batches of 32", |cpu| {
            vec![("M tasks/s", measure_rate(&mut senders::create_producer_sender(configure_default(cpu)), 32))]
        }),
        Case::new("lean, batches of 32", |cpu| {
            vec![("M tasks/s", measure_rate(&mut senders::create_producer_sender(configure_lean(cpu)), 32))]
        }),
    ]
}

pub const TARGETS: &[Target] = &[
    Target::new("default", "M tasks/s", "rtrb, boxed", AtLeast(3.5)),
    Target::new("default", "mid ns", "crossbeam, spinning", AtMost(0.55)),
    Target::new("default", "mid ns", "disruptor", AtMost(1.0)),
    Target::new("default, one of several", "mid ns", "disruptor", AtMost(1.0)),
    Target::new("lean", "M tasks/s", "disruptor", AtLeast(3.0)),
    Target::new("lean", "mid ns", "disruptor", AtMost(0.75)),
    Target::new("lean", "p99 ns", "disruptor", AtMost(0.75)),
    Target::new("lean", "mid ns", "one-line floor", AtMost(1.1)),
    Target::new("lean, batches of 32", "M tasks/s", "disruptor, tuned long", AtLeast(1.0)),
    Target::new("lean, batches of 32", "M tasks/s", "disruptor, batches of 32", AtLeast(1.0)),
    Target::new("default, handle", "M tasks/s", "default", AtLeast(0.85)),
];
