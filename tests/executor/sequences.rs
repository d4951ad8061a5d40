//! Random sequences of calls across the whole API, compared with a sequential model.

use striped_executor::{At, ErrorKind, Idle, Order, PanicPolicy, Producer, Timing, WhenFull};

use crate::support::*;

/// The numbers of the tasks that a stripe has run since its state was built.
type State = Vec<u32>;

#[derive(Default)]
struct Model {
    states: Vec<State>,
    restarts_on_panic: bool,
    accepted: u64,
    panicked: u64,
    last_number: u32,
}

impl Model {
    /// Applies a task to the model and returns it for the executor. A large `PADDING_BYTES` causes it to be boxed.
    fn create_task<const PADDING_BYTES: usize>(
        &mut self,
        stripe: usize,
        should_panic: bool,
    ) -> impl FnOnce(&mut State) -> State + Send + use<PADDING_BYTES> {
        self.last_number += 1;
        self.accepted += 1;
        self.panicked += u64::from(should_panic);
        let number = self.last_number;
        let padding = [self.last_number as u8; PADDING_BYTES];
        self.states[stripe].push(number);
        if should_panic && self.restarts_on_panic {
            self.states[stripe].clear();
        }
        move |state| {
            assert!(padding.iter().all(|&byte| byte == number as u8));
            state.push(number);
            if should_panic {
                panic_silently("planned");
            }
            state.clone()
        }
    }
}

fn discard_result(task: impl FnOnce(&mut State) -> State + Send) -> impl FnOnce(&mut State) + Send {
    |state| {
        task(state);
    }
}

fn run_sequence(seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let stripe_count = rng.usize(1..4);
    let restarts_on_panic = rng.bool();
    let is_submission_order = rng.u8(..4) > 0;
    let executor = create_builder(stripe_count)
        .lane_bytes(rng.usize(MIN_LANE_BYTES..5000))
        .timing(rng.choice([Timing::Every, Timing::Sampled(3), Timing::Off]).unwrap())
        .order(if is_submission_order { Order::Submission } else { Order::PerProducer })
        .idle(rng.choice([Idle::Park, Idle::default()]).unwrap())
        .when_full(rng.choice([WhenFull::Wait, WhenFull::Grow { max_bytes: 12_000 }]).unwrap())
        .panic_policy(if restarts_on_panic { PanicPolicy::Restart } else { PanicPolicy::Continue })
        .unordered_capacity(3)
        .keep_states()
        .build_with(|_| State::new())
        .unwrap();
    let mut model = Model { states: vec![State::new(); stripe_count], restarts_on_panic, ..Model::default() };
    let mut producers: Vec<Producer<State>> =
        (0..if is_submission_order { 4 } else { 1 }).map(|_| executor.producer()).collect();
    for _ in 0..rng.usize(..300) {
        let key = rng.u8(..);
        let should_panic = rng.u8(..12) == 0;
        let producer_index = rng.usize(..producers.len());
        let stripe = executor.stripe_of(key);
        let producer = &mut producers[producer_index];
        match rng.u8(..20) {
            0..6 => producer.execute(key, discard_result(model.create_task::<0>(stripe, should_panic))).unwrap(),
            6 => producer.execute_at(stripe, discard_result(model.create_task::<500>(stripe, should_panic))).unwrap(),
            7 => producer
                .execute_timeout(key, TEST_TIMEOUT, discard_result(model.create_task::<2000>(stripe, should_panic)))
                .unwrap(),
            8..11 if is_submission_order => {
                executor.execute(key, discard_result(model.create_task::<40>(stripe, should_panic))).unwrap();
            }
            11..13 => producer.batch(|batch| {
                for stripe in (0..rng.usize(..80)).map(|offset| offset % stripe_count) {
                    batch
                        .execute(At(stripe), discard_result(model.create_task::<9>(stripe, rng.u8(..30) == 0)))
                        .unwrap();
                }
            }),
            13 => {
                let reply = producer.submit(key, model.create_task::<3>(stripe, should_panic)).unwrap().wait();
                assert_eq!(reply.ok(), (!should_panic).then(|| model.states[stripe].clone()), "seed {seed}");
            }
            14 => {
                assert_eq!(producer.broadcast(|state| state.clone()).wait().unwrap(), model.states, "seed {seed}");
                model.accepted += stripe_count as u64;
            }
            15 => {
                // Dropping the producer before creating the next one preserves even per-producer order.
                producers.swap_remove(producer_index);
                producers.push(executor.producer());
            }
            16 => {
                executor.flush().unwrap();
                let total = executor.stats().total;
                assert_eq!(total.completed + total.panicked, model.accepted, "seed {seed}");
                assert_eq!(total.panicked, model.panicked, "seed {seed}");
                assert_eq!(total.queued, 0, "seed {seed}");
            }
            17 => {
                executor.urgent().execute(key, |_| ()).unwrap();
                model.accepted += 1;
            }
            _ => {
                executor
                    .execute_any(move || {
                        if should_panic {
                            panic_silently("planned");
                        }
                    })
                    .unwrap();
                model.accepted += 1;
                model.panicked += u64::from(should_panic);
            }
        }
    }
    let should_abort = rng.u8(..4) == 0;
    if should_abort {
        executor.abort();
    } else {
        executor.close();
    }
    assert_eq!(producers[0].execute(0, |_| ()).unwrap_err().kind(), ErrorKind::Closed);
    let (report, states) = executor.shutdown_with_states();
    assert_eq!(verify_report(report.clone()).accepted, model.accepted, "seed {seed}");
    assert_eq!(report.rejected, 1, "seed {seed}");
    if !should_abort {
        assert_eq!(report.panicked, model.panicked, "seed {seed}");
        assert_eq!(Vec::from_iter(states.into_iter().flatten()), model.states, "seed {seed}");
    }
}

#[test]
fn random_sequences_of_calls_match_a_sequential_model() {
    for seed in 0..120 {
        run_sequence(seed);
    }
}
