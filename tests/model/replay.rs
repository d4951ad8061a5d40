//! One input gives one result: the output, the checkpoints and the final state equal those of a single thread.

use std::collections::BTreeMap;
use std::sync::mpsc;

use fastrand::Rng;
use striped_executor::{Ahead, Executor, Idle, Keyed, Routing, Simulation, Timing};

type Values = BTreeMap<u16, u64>;
type State = Keyed<u16, u64>;

const OPERATION_COUNT: usize = 400;

#[derive(Clone, Copy)]
enum Operation {
    /// It has no output.
    Update(u16),
    Read(u16),
    /// Each key's value depends on those of the keys before it.
    Combine([u16; 3]),
    Checkpoint,
}

/// It is not commutative, so any change of order changes the result.
fn mix(value: &mut u64, input: u64) -> u64 {
    *value = (value.rotate_left(17) ^ input).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    *value
}

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    outputs: Vec<u64>,
    /// The values at each checkpoint, by its offset.
    checkpoints: BTreeMap<u64, Values>,
}

/// The last operation is a checkpoint, which has the final state.
fn generate_input(rng: &mut Rng) -> Vec<Operation> {
    let key_count = [2, 10, 300][rng.usize(..3)];
    let mut generate_operation = || match rng.u8(..40) {
        0 => Operation::Checkpoint,
        1..12 => Operation::Combine([(); 3].map(|()| rng.u16(..key_count))),
        12..24 => Operation::Read(rng.u16(..key_count)),
        _ => Operation::Update(rng.u16(..key_count)),
    };
    (0..OPERATION_COUNT).map(|_| generate_operation()).chain([Operation::Checkpoint]).collect()
}

fn run_on_one_thread(input: &[Operation]) -> Outcome {
    let mut outcome = Outcome::default();
    let mut values = Values::new();
    for (offset, &operation) in (0..).zip(input) {
        let mut mix_into = |input, key| mix(values.entry(key).or_default(), input);
        match operation {
            Operation::Update(key) => _ = mix_into(offset, key),
            Operation::Read(key) => outcome.outputs.push(mix_into(offset, key)),
            Operation::Combine(keys) => outcome.outputs.push(keys.into_iter().fold(offset, mix_into)),
            Operation::Checkpoint => _ = outcome.checkpoints.insert(offset, values.clone()),
        }
    }
    outcome
}

fn run_on_stripes(input: &[Operation], rng: &mut Rng, simulation: Option<&Simulation>) -> Outcome {
    let (snapshot_sender, snapshots) = mpsc::channel();
    let executor = Executor::builder::<State>()
        .stripes(rng.usize(1..=5))
        .simulated(simulation)
        .lane_bytes([1152, 1 << 16][rng.usize(..2)])
        .routing([Routing::Hash, Routing::Table { max_keys: 512 }][rng.usize(..2)])
        .timing([Timing::Every, Timing::Off][rng.usize(..2)])
        .idle([Idle::Adaptive, Idle::Park][rng.usize(..2)])
        .on_checkpoint(move |state, offset| snapshot_sender.send((offset, state.take_snapshot())))
        .build_with(|_| State::new())
        .expect("the settings are valid");
    let (mut sender, mut receiver) = executor.create_ordered_channel();
    let mut outcome = Outcome::default();
    let mut replies = Vec::new();
    for (offset, &operation) in (0..).zip(input) {
        match operation {
            Operation::Update(key) => executor.update(key, move |value| _ = mix(value, offset)).unwrap(),
            Operation::Read(key) => {
                sender.submit(Ahead(key), move |state| mix(state.entry(key).or_default(), offset)).unwrap()
            }
            Operation::Combine(keys) => {
                let combine = move |states: &mut striped_executor::States<'_, State>| {
                    (0..3).fold(offset, |input, index| mix(states[index].entry(keys[index]).or_default(), input))
                };
                sender.submit_multi(keys.map(Ahead), combine).unwrap();
            }
            Operation::Checkpoint => replies.push((offset, executor.start_checkpoint(offset).unwrap())),
        }
        if rng.u8(..8) == 0 {
            outcome.outputs.extend(receiver.try_recv().map(Result::unwrap));
        }
    }
    drop(sender);
    outcome.outputs.extend(std::iter::from_fn(|| receiver.recv()).map(Result::unwrap));
    for (offset, reply) in replies {
        assert_eq!(reply.wait(), Ok(offset));
    }
    // The snapshots are read last, so each has outlived the later writes.
    for (offset, snapshot) in snapshots.try_iter() {
        outcome.checkpoints.entry(offset).or_default().extend(snapshot.iter());
    }
    outcome
}

pub fn check_replay(seed: u64, simulation: Option<&Simulation>) {
    let rng = &mut Rng::with_seed(seed);
    let input = generate_input(rng);
    assert_eq!(run_on_stripes(&input, rng, simulation), run_on_one_thread(&input));
}
