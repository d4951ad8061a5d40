//! Ordered results, multi-key tasks, checkpoints and snapshots, each compared with what a user would do without it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::hint::black_box;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use pariter::IteratorExt;
use striped_executor::{At, Executor, Group, Handle, Keyed, Producer, Reply, States};
use striped_peers::pin_current_thread;

use crate::rounds::Bound::{AtLeast, AtMost};
use crate::rounds::{Case, Metrics, Target};
use crate::senders::{build_executor, configure_default};
use crate::workload::spin_for_ns;

const RATE_METRIC: &str = "M tasks/s";
const RESULT_COUNT: u64 = 200_000;
/// The most results that any case has in flight. It is the default capacity of an ordered channel.
const WINDOW: u64 = 4096;

type Report = [u64; 3];

fn make_report(index: u64) -> Report {
    [index, index + 1, index + 2]
}

fn measure_rate(task_count: u64, run_tasks: impl FnOnce()) -> Metrics {
    let started_at = Instant::now();
    run_tasks();
    vec![(RATE_METRIC, task_count as f64 / started_at.elapsed().as_secs_f64() / 1e6)]
}

/// One thread submits, and receives in order the result of the task that it submitted `WINDOW` tasks earlier.
fn measure_ordered_results<C>(
    mut channel: C,
    submit: impl Fn(&mut C, u64),
    receive: impl Fn(&mut C) -> Report,
) -> Metrics {
    measure_rate(RESULT_COUNT, || {
        for index in 0..RESULT_COUNT + WINDOW {
            if index >= WINDOW {
                assert_eq!(receive(&mut channel), make_report(index - WINDOW));
            }
            if index < RESULT_COUNT {
                submit(&mut channel, index);
            }
        }
    })
}

fn measure_ordered_channel(cpu: usize) -> Metrics {
    let executor = build_executor(configure_default(cpu));
    measure_ordered_results(
        executor.create_ordered_channel(),
        |(sender, _), index| sender.submit(index, move |()| make_report(index)).expect("task rejected"),
        |(_, receiver)| receiver.recv().expect("the channel is finished").expect("task failed"),
    )
}

fn measure_reply_queue(cpu: usize) -> Metrics {
    let executor = build_executor(configure_default(cpu));
    measure_ordered_results(
        (executor.producer(), VecDeque::<Reply<Report>>::with_capacity(WINDOW as usize)),
        |(producer, replies), index| {
            replies.push_back(producer.submit(index, move |()| make_report(index)).expect("task rejected"))
        },
        |(_, replies)| replies.pop_front().expect("no reply is pending").wait().expect("task failed"),
    )
}

/// Both threads busy-poll, and the reorder buffer is an array.
fn measure_crossbeam_reordering(cpu: usize) -> Metrics {
    let (task_sender, task_receiver) = crossbeam_channel::bounded::<u64>(WINDOW as usize);
    let (result_sender, result_receiver) = crossbeam_channel::bounded(WINDOW as usize);
    let worker = std::thread::spawn(move || {
        pin_current_thread(cpu);
        loop {
            match task_receiver.try_recv() {
                Ok(index) => result_sender.send((index, make_report(index))).expect("the receiver was dropped"),
                Err(error) if error.is_disconnected() => return,
                Err(_) => {}
            }
        }
    });
    let receive = |(buffer, next_index): &mut (Vec<Option<Report>>, u64)| loop {
        if let Some(report) = buffer[(*next_index % WINDOW) as usize].take() {
            *next_index += 1;
            return report;
        }
        if let Ok((index, report)) = result_receiver.try_recv() {
            buffer[(index % WINDOW) as usize] = Some(report);
        }
    };
    let submit = move |_: &mut _, index| task_sender.send(index).expect("the worker has exited");
    let metrics = measure_ordered_results((vec![None; WINDOW as usize], 0), submit, receive);
    worker.join().expect("the worker panicked");
    metrics
}

fn measure_pariter(cpu: usize) -> Metrics {
    let mut is_pinned = false;
    let map_index = move |index| {
        if !std::mem::replace(&mut is_pinned, true) {
            pin_current_thread(cpu);
        }
        make_report(index)
    };
    let reports =
        (0..RESULT_COUNT).parallel_map_custom(|options| options.threads(1).buffer_size(WINDOW as usize), map_index);
    measure_rate(RESULT_COUNT, || assert!(reports.eq((0..RESULT_COUNT).map(make_report))))
}

const ACCOUNT_COUNT: usize = 1024;
const TRANSFER_COUNT: u64 = 200_000;
/// They fit in lanes of the default size.
const CROSS_STRIPE_TRANSFER_COUNT: u64 = 1500;
const MIXED_TASK_COUNT: u64 = 3000;

struct Bank {
    balances: Vec<i64>,
    /// For a transfer by inside submits: the accounts that one has locked, and the transfers that wait for each.
    locks: Vec<Option<VecDeque<[usize; 2]>>>,
    unlocked_count: u64,
    last_unlocked_at: Option<Instant>,
}

fn build_bank(cpus: &[usize]) -> Executor<Bank> {
    let make_bank = |_| Bank {
        balances: vec![0; ACCOUNT_COUNT],
        locks: vec![None; ACCOUNT_COUNT],
        unlocked_count: 0,
        last_unlocked_at: None,
    };
    Executor::builder().cores(cpus.iter().copied()).build_with(make_bank).expect("cannot build the executor")
}

fn transfer(states: &mut States<'_, Bank>, [from, to]: [usize; 2]) {
    states[0].balances[from] -= 1;
    states[1].balances[to] += 1;
}

/// Returns two accounts. The first is even, and the second is odd.
fn choose_accounts(index: u64) -> [usize; 2] {
    let index = index as usize;
    [index * 14 % ACCOUNT_COUNT, (index * 22 + 1) % ACCOUNT_COUNT]
}

fn measure_one_stripe_transfers(cpu: usize, is_multi_key: bool) -> Metrics {
    let bank = build_bank(&[cpu]);
    let mut producer = bank.producer();
    let started_at = Instant::now();
    for accounts @ [from, to] in (0..TRANSFER_COUNT).map(choose_accounts) {
        if is_multi_key {
            producer.execute_multi(accounts, move |states| transfer(states, accounts)).expect("task rejected");
        } else {
            let transfer = move |bank: &mut Bank| {
                bank.balances[from] -= 1;
                bank.balances[to] += 1;
            };
            producer.execute(from, transfer).expect("task rejected");
        }
    }
    bank.flush().expect("flush failed");
    vec![("task ns", started_at.elapsed().as_secs_f64() * 1e9 / TRANSFER_COUNT as f64)]
}

/// The first hop of a transfer by inside submits. It locks the first account, the second hop credits the other, and the third
/// debits and unlocks. The accounts of each stripe have the parity of its index.
fn start_locked_transfer(bank: &mut Bank, handle: &'static Handle<Bank>, accounts @ [from, to]: [usize; 2]) {
    if let Some(waiting_transfers) = &mut bank.locks[from] {
        waiting_transfers.push_back(accounts);
        return;
    }
    bank.locks[from] = Some(VecDeque::new());
    continue_locked_transfer(handle, [from, to]);
}

fn continue_locked_transfer(handle: &'static Handle<Bank>, [from, to]: [usize; 2]) {
    let debit_and_unlock = move |bank: &mut Bank| {
        bank.balances[from] -= 1;
        bank.unlocked_count += 1;
        if bank.unlocked_count == CROSS_STRIPE_TRANSFER_COUNT {
            bank.last_unlocked_at = Some(Instant::now());
        }

        match bank.locks[from].as_mut().and_then(VecDeque::pop_front) {
            Some(accounts) => continue_locked_transfer(handle, accounts),
            None => bank.locks[from] = None,
        }
    };
    let credit = move |bank: &mut Bank| {
        bank.balances[to] += 1;
        handle.execute(At(from), debit_and_unlock).expect("task rejected");
    };
    handle.execute(At(to), credit).expect("task rejected");
}

/// Blocks the stripes while `submit_tasks` fills their lanes, and measures the rate at which they then drain them. So two
/// CPUs suffice for two stripes.
fn measure_drain(bank: &Executor<Bank>, task_count: u64, submit_tasks: impl FnOnce(&mut Producer<Bank>)) -> Metrics {
    let start_barrier = Arc::new(Barrier::new(bank.stripe_count() + 1));
    let task_barrier = Arc::clone(&start_barrier);
    let mut producer = bank.producer();
    drop(producer.broadcast(move |_| _ = task_barrier.wait()));
    // The stripes read the clock, because this thread shares its CPU with one of them.
    let start_times = producer.broadcast(|_| Instant::now());
    let submits_started_at = Instant::now();
    submit_tasks(&mut producer);
    let submit_ns = submits_started_at.elapsed().as_secs_f64() * 1e9 / task_count as f64;
    let end_times = producer.broadcast(|_| Instant::now());
    start_barrier.wait();
    std::thread::sleep(Duration::from_millis(10));

    let read_unlock_times = || bank.broadcast(|bank| bank.last_unlocked_at).wait().expect("task failed");
    let unlock_times = Group::new().with(bank).quiesce(Duration::MAX, read_unlock_times).expect("quiesce failed");
    let started_at = start_times.wait().expect("task failed").into_iter().max().expect("there is a stripe");
    let end_times = end_times.wait().expect("task failed").into_iter().chain(unlock_times.into_iter().flatten());
    let duration = end_times.max().expect("there is a stripe") - started_at;
    vec![(RATE_METRIC, task_count as f64 / duration.as_secs_f64() / 1e6), ("submit ns", submit_ns)]
}

fn measure_cross_stripe_transfers(cpus: [usize; 2], account_count: usize, is_multi_key: bool) -> Metrics {
    let bank = build_bank(&cpus);
    let handle: &'static Handle<Bank> = Box::leak(Box::new(bank.handle()));
    // The stripes' lanes to each other are opened and grown before the timing starts.
    for stripe in 0..2 {
        let fill_lane =
            move |_: &mut Bank| (0..5000).for_each(|_| handle.execute(At(1 - stripe), |_| ()).expect("task rejected"));
        bank.submit(At(stripe), fill_lane).expect("task rejected").wait().expect("task failed");
    }
    measure_drain(&bank, CROSS_STRIPE_TRANSFER_COUNT, |producer| {
        for index in 0..CROSS_STRIPE_TRANSFER_COUNT {
            let accounts = choose_accounts(index).map(|account| account % account_count);
            if is_multi_key {
                producer
                    .execute_multi(accounts.map(At), move |states| transfer(states, accounts))
                    .expect("task rejected");
            } else {
                let start = move |bank: &mut Bank| start_locked_transfer(bank, handle, accounts);
                producer.execute(At(accounts[0]), start).expect("task rejected");
            }
        }
    })
}

/// Each task takes 1 µs. One in twenty has a key on each of two stripes, and the others have a random key.
fn measure_mixed_tasks(cpus: &[usize]) -> Metrics {
    let mut random = fastrand::Rng::with_seed(3);
    measure_drain(&build_bank(cpus), MIXED_TASK_COUNT, |producer| {
        for _ in 0..MIXED_TASK_COUNT {
            if random.u8(..20) == 0 {
                producer.execute_multi([At(0), At(1)], |_| spin_for_ns(1000.0)).expect("task rejected");
            } else {
                producer.execute(random.u64(..), |_| spin_for_ns(1000.0)).expect("task rejected");
            }
        }
    })
}

fn measure_rate_with_checkpoints(cpu: usize, period: Duration) -> Metrics {
    const TASK_COUNT: u64 = 2_000_000;
    let builder = configure_default::<u64>(cpu).on_checkpoint(|_, _| Ok::<(), Infallible>(()));
    let executor = builder.build_with(|_| 0).expect("cannot build the executor");
    let mut producer = executor.producer();
    let mut replies = Vec::new();
    let metrics = measure_rate(TASK_COUNT, || {
        let mut checkpoint_started_at = Instant::now();
        for index in 0..TASK_COUNT {
            producer.execute(index, move |sum| *sum += index).expect("task rejected");
            if index % 1024 == 0 && checkpoint_started_at.elapsed() >= period {
                checkpoint_started_at = Instant::now();
                replies.push(producer.start_checkpoint(index).expect("checkpoint refused"));
            }
        }
        executor.flush().expect("flush failed");
    });
    assert!(replies.into_iter().all(|reply| reply.wait().is_ok()));
    metrics
}

type Accounts = Keyed<u64, [u64; 4]>;

/// Updates random accounts of a million, one in each `gap_ns`, while the stripe takes a copy that is kept until the end.
/// The delay of a task is the time from its submit to its end.
fn measure_delay_of_copy<T: Send + 'static>(cpu: usize, gap_ns: f64, copy: fn(&mut Accounts) -> T) -> Metrics {
    const KEY_COUNT: u64 = 1_000_000;
    let make_accounts = |_| Accounts::from_iter((0..KEY_COUNT).map(|key| (key, [key; 4])));
    let executor = configure_default(cpu).build_with(make_accounts).expect("cannot build the executor");
    let mut producer = executor.producer();
    let mut random = fastrand::Rng::with_seed(4);
    let mut reply = None;
    for index in 0..3000 {
        if index == 100 {
            reply = Some(producer.submit(0, copy).expect("task rejected"));
        }
        producer.update(random.u64(..KEY_COUNT), |account| account[0] += 1).expect("task rejected");
        spin_for_ns(gap_ns);
    }
    executor.flush().expect("flush failed");
    drop(black_box(reply));
    let latency = executor.latency();
    vec![("max wait us", latency.wait.max() as f64 / 1e3), ("max run us", latency.run.max() as f64 / 1e3)]
}

pub fn create_cases(sender_cpu: usize) -> Vec<Case> {
    let mut cases = vec![
        Case::new("ordered, channel", measure_ordered_channel),
        Case::new("ordered, replies", measure_reply_queue),
        Case::new("ordered, crossbeam", measure_crossbeam_reordering),
        Case::new("ordered, pariter", measure_pariter),
        Case::new("one stripe, execute", |cpu| measure_one_stripe_transfers(cpu, /* is_multi_key */ false)),
        Case::new("one stripe, execute_multi", |cpu| measure_one_stripe_transfers(cpu, /* is_multi_key */ true)),
    ];
    for account_count in [ACCOUNT_COUNT, 2] {
        for (method, is_multi_key) in [("execute_multi", true), ("lock flag", false)] {
            let run_round = move |cpu| measure_cross_stripe_transfers([sender_cpu, cpu], account_count, is_multi_key);
            cases.push(Case::new(format!("{account_count} accounts, {method}"), run_round));
        }
    }
    cases.extend([
        Case::new("mixed, two stripes", move |cpu| measure_mixed_tasks(&[sender_cpu, cpu])),
        Case::new("mixed, one stripe", |cpu| measure_mixed_tasks(&[cpu])),
        Case::new("checkpoints, every 10 ms", |cpu| measure_rate_with_checkpoints(cpu, Duration::from_millis(10))),
        Case::new("checkpoints, none", |cpu| measure_rate_with_checkpoints(cpu, Duration::MAX)),
    ]);
    for (rate, gap_ns) in [("10k/s", 100_000.0), ("100k/s", 10_000.0)] {
        cases.push(Case::new(format!("copy at {rate}, snapshot"), move |cpu| {
            measure_delay_of_copy(cpu, gap_ns, Keyed::take_snapshot)
        }));
        cases.push(Case::new(format!("copy at {rate}, clone"), move |cpu| {
            measure_delay_of_copy(cpu, gap_ns, |accounts| accounts.clone())
        }));
    }
    cases
}

pub const TARGETS: &[Target] = &[
    Target::new("ordered, channel", RATE_METRIC, "ordered, replies", AtLeast(3.0)),
    Target::new("ordered, channel", RATE_METRIC, "ordered, crossbeam", AtLeast(3.0)),
    Target::new("ordered, channel", RATE_METRIC, "ordered, pariter", AtLeast(3.0)),
    Target::new("one stripe, execute_multi", "task ns", "one stripe, execute", AtMost(1.25)),
    Target::new("1024 accounts, execute_multi", RATE_METRIC, "1024 accounts, lock flag", AtLeast(2.0)),
    Target::new("2 accounts, execute_multi", RATE_METRIC, "2 accounts, lock flag", AtLeast(2.0)),
    Target::new("mixed, two stripes", RATE_METRIC, "mixed, one stripe", AtLeast(1.6)),
    Target::new("checkpoints, every 10 ms", RATE_METRIC, "checkpoints, none", AtLeast(0.97)),
    Target::new("copy at 10k/s, snapshot", "max wait us", "copy at 10k/s, clone", AtMost(0.01)),
    Target::new("copy at 100k/s, snapshot", "max wait us", "copy at 100k/s, clone", AtMost(0.01)),
];
