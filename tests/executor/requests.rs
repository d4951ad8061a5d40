//! Every shape of task in every mode, and the fairness of waiting for capacity.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use striped_executor::{Error, ErrorKind, Executor, Handle, Keyed, Producer, WhenFull, WhenUnorderedFull};

use crate::support::*;

type State = Keyed<String, u64>;
type RunCount = Arc<AtomicU64>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Plain,
    Reply,
    Update,
    UpdateStr,
    UpdateWith,
    Bytes,
    Delayed,
    Unordered,
    Broadcast,
}

const SHAPES: [Shape; 9] = [
    Shape::Plain,
    Shape::Reply,
    Shape::Update,
    Shape::UpdateStr,
    Shape::UpdateWith,
    Shape::Bytes,
    Shape::Delayed,
    Shape::Unordered,
    Shape::Broadcast,
];

/// Sends a task of `$shape` that increments `$run_count`. `$mode` is the method call that sends the request.
macro_rules! send_shape {
    ($builder:expr, $shape:expr, $run_count:expr, $($mode:tt)+) => {{
        let run_count = Arc::clone($run_count);
        let run = move || _ = run_count.fetch_add(1, SeqCst);
        let builder = $builder;
        let key = "key".to_owned();
        match $shape {
            Shape::Plain => builder.execute(key, move |_| run()).$($mode)+.map_err(Error::from),
            Shape::Reply => builder.submit(key, move |_| run()).$($mode)+.map(drop).map_err(Error::from),
            Shape::Update => builder.update(key, move |_| run()).$($mode)+.map_err(Error::from),
            Shape::UpdateStr => builder.update_str(&key, move |_| run()).$($mode)+.map_err(Error::from),
            Shape::UpdateWith => builder.update_with(key, move |_, _| run()).$($mode)+.map_err(Error::from),
            Shape::Bytes => {
                let check_and_run = move |_: &mut State, bytes: &[u8]| {
                    assert_eq!(bytes, b"payload");
                    run();
                };
                builder.execute_with_bytes(key, b"payload", check_and_run).$($mode)+.map_err(Error::from)
            }
            Shape::Delayed => builder.execute_after(key, Duration::ZERO, move |_| run()).$($mode)+.map_err(Error::from),
            Shape::Unordered => builder.execute_any(run).$($mode)+.map_err(Error::from),
            Shape::Broadcast => builder.broadcast(move |_| run()).$($mode)+.into_iter().next().unwrap().map(drop),
        }
    }};
}

/// A handle, or a producer of the same class.
struct Sender {
    handle: Handle<State>,
    producer: Option<Producer<State>>,
}

impl Sender {
    fn start_request(&mut self) -> striped_executor::RequestBuilder<'_, State> {
        match &mut self.producer {
            Some(producer) => producer.request(),
            None => self.handle.request(),
        }
    }

    fn try_send(&mut self, shape: Shape, run_count: &RunCount) -> Result<(), Error> {
        send_shape!(self.start_request(), shape, run_count, try_send())
    }

    fn send_timeout(&mut self, shape: Shape, run_count: &RunCount, timeout: Duration) -> Result<(), Error> {
        send_shape!(self.start_request(), shape, run_count, send_timeout(timeout))
    }

    async fn send_async(&mut self, shape: Shape, run_count: &RunCount) -> Result<(), Error> {
        send_shape!(self.start_request(), shape, run_count, send_async().await)
    }
}

fn poll_once<T>(future: std::pin::Pin<&mut impl Future<Output = T>>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn every_shape_can_be_sent_in_every_mode_and_class_from_a_producer_and_a_handle() {
    for (is_urgent, uses_producer) in [(false, false), (false, true), (true, false), (true, true)] {
        for shape in SHAPES {
            let case = format!("{shape:?}, urgent: {is_urgent}, producer: {uses_producer}");
            let builder = create_builder(1).lane_bytes(4096).unordered_capacity(4).when_full(WhenFull::Reject);
            let executor = builder.build_with(|_| State::new()).unwrap();
            let handle = if is_urgent { executor.urgent().clone() } else { executor.handle() };
            let mut sender = Sender { producer: uses_producer.then(|| handle.producer()), handle };
            let run_count = RunCount::default();

            let blocker = block_stripe(&executor, 0);
            let accepted_count = fill_queue(|_| sender.try_send(shape, &run_count));
            assert_eq!(executor.stats().total.retries, 1, "{case}");
            let by_policy = send_shape!(sender.start_request(), shape, &run_count, send());
            assert_eq!(by_policy.unwrap_err().kind(), ErrorKind::Full, "{case}");
            assert_eq!(sender.send_timeout(shape, &run_count, ms(1)).unwrap_err().kind(), ErrorKind::Timeout, "{case}");
            assert!(poll_once(pin!(sender.send_async(shape, &run_count))).is_pending(), "{case}");
            {
                let mut future = pin!(sender.send_async(shape, &run_count));
                assert!(poll_once(future.as_mut()).is_pending(), "{case}");
                drop(blocker);
                create_runtime().block_on(future).unwrap();
            }
            sender.send_timeout(shape, &run_count, TEST_TIMEOUT).unwrap();

            let report = shutdown_and_verify(executor);
            assert_eq!(run_count.load(SeqCst), accepted_count + 2, "{case}");
            assert_eq!((report.rejected, report.retries), (3, 2), "{case}");
            assert_eq!(sender.try_send(shape, &run_count).unwrap_err().kind(), ErrorKind::Closed, "{case}");
        }
    }
}

#[test]
fn a_request_waits_for_delayed_bytes_in_its_own_mode() {
    let builder = create_builder(1).delayed_bytes(1024).when_full(WhenFull::Discard);
    let executor = builder.build_with(|_| State::new()).unwrap();
    let mut sender = Sender { handle: executor.handle(), producer: None };
    let run_count = RunCount::default();
    let blocker = block_stripe(&executor, 0);
    let accepted_count = fill_queue(|_| sender.try_send(Shape::Delayed, &run_count));
    let error = sender.try_send(Shape::Delayed, &run_count).unwrap_err();
    assert!(error.to_string().contains("`delayed_bytes`"), "{error}");
    assert_eq!(sender.send_timeout(Shape::Delayed, &run_count, ms(1)).unwrap_err().kind(), ErrorKind::Timeout);

    let mut future = pin!(sender.send_async(Shape::Delayed, &run_count));
    assert!(poll_once(future.as_mut()).is_pending());
    drop(blocker);
    create_runtime().block_on(future).unwrap();
    shutdown_and_verify(executor);
    assert_eq!(run_count.load(SeqCst), accepted_count + 1);
}

#[test]
fn dropping_a_delayed_request_wakes_the_submit_that_waits_for_its_bytes() {
    let executor = create_builder(1).lane_bytes(MIN_LANE_BYTES).delayed_bytes(128).build().unwrap();
    let blocker = block_stripe(&executor, 0);
    let mut producer = executor.producer();
    fill_queue(|_| producer.try_execute(0, |()| ()));
    // It holds all the delayed bytes while it waits for the lane.
    let mut first_future = Box::pin(producer.request().execute_after(0, Duration::ZERO, |()| ()).send_async());
    assert!(poll_once(first_future.as_mut()).is_pending());
    drop(blocker);
    executor.flush().unwrap();

    let handle = executor.handle();
    let waiter = std::thread::spawn(move || handle.execute_after(0, Duration::ZERO, |()| ()).is_ok());
    std::thread::sleep(ms(50));
    assert!(!waiter.is_finished());
    drop(first_future);
    wait_until("the second submit returns", || waiter.is_finished());
    assert!(waiter.join().unwrap());
    shutdown_and_verify(executor);
}

#[test]
fn a_waiting_request_does_not_cause_a_task_that_fits_to_be_discarded() {
    let executor =
        create_builder::<()>(1).delayed_bytes(4096).when_full(WhenFull::Discard).on_error(|_| ()).build().unwrap();
    let payload = [0_u8; 3000];
    let large_task = move |(): &mut ()| _ = std::hint::black_box(payload);
    executor.execute_after(0, TEST_TIMEOUT, large_task).unwrap();
    let mut waiting_future = pin!(executor.request().execute_after(0, Duration::ZERO, large_task).send_async());
    assert!(poll_once(waiting_future.as_mut()).is_pending());

    let log = Log::default();
    executor.execute_after(0, Duration::ZERO, log.create_task("small")).unwrap();
    assert_eq!(executor.stats().total.discarded, 0);
    assert_eq!(log.wait_for_entries(1), ["small"]);
}

#[test]
fn a_request_that_does_not_wait_is_never_discarded_or_run_on_its_caller() {
    for policy in [WhenFull::Discard.into(), WhenUnorderedFull::DiscardOldest, WhenUnorderedFull::RunOnCaller] {
        let executor = create_builder::<()>(1).unordered_capacity(4).when_unordered_full(policy).build().unwrap();
        let blocker = block_stripe(&executor, 0);
        assert_eq!(fill_queue(|_| executor.request().execute_any(|| ()).try_send()), 4);
        let total = executor.stats().total;
        assert_eq!((total.discarded, total.completed), (0, 0));
        drop(blocker);
        shutdown_and_verify(executor);
    }
}

#[test]
fn waiting_futures_sleep_and_are_polled_a_few_times_for_each_submit() {
    const SENDER_COUNT: u64 = 1000;
    const SUBMITS_PER_SENDER: u64 = 10;
    for shape in [Shape::Plain, Shape::Unordered] {
        let executor = create_builder(1).build_with(|_| State::new()).unwrap();
        let run_count = RunCount::default();
        let poll_count = Arc::new(AtomicU64::new(0));
        let blocker = block_stripe(&executor, 0);
        let create_sender = || Sender { handle: executor.handle(), producer: None };
        let backlog = fill_queue(|_| create_sender().try_send(shape, &run_count));

        let runtime = create_runtime();
        let tasks = Vec::from_iter((0..SENDER_COUNT).map(|_| {
            let mut sender = create_sender();
            let run_count = Arc::clone(&run_count);
            let poll_count = Arc::clone(&poll_count);
            let mut submits = Box::pin(async move {
                for _ in 0..SUBMITS_PER_SENDER {
                    sender.send_async(shape, &run_count).await.unwrap();
                }
            });
            runtime.spawn(std::future::poll_fn(move |context| {
                poll_count.fetch_add(1, SeqCst);
                submits.as_mut().poll(context)
            }))
        }));
        // It runs after every sender's first poll.
        runtime.spawn(async move { drop(blocker) });
        for task in tasks {
            runtime.block_on(task).unwrap();
        }

        shutdown_and_verify(executor);
        let submit_count = SENDER_COUNT * SUBMITS_PER_SENDER;
        assert_eq!(run_count.load(SeqCst), backlog + submit_count);
        let poll_count = poll_count.load(SeqCst);
        assert!(poll_count <= 4 * submit_count, "{shape:?}: {poll_count} polls for {submit_count} submits");
    }
}

#[test]
fn a_future_that_is_never_polled_again_does_not_keep_unordered_tasks_out() {
    let executor: Executor = create_builder(1).unordered_capacity(4).build().unwrap();
    let blocker = block_stripe(&executor, 0);
    fill_queue(|_| executor.request().execute_any(|| ()).try_send());
    let mut abandoned_future = Box::pin(executor.request().execute_any(|| unreachable!()).send_async());
    assert!(poll_once(abandoned_future.as_mut()).is_pending());
    drop(blocker);

    executor.execute_any(|| ()).unwrap();
    create_runtime().block_on(executor.request().execute_any(|| ()).send_async()).unwrap();
    wait_until("a submit that does not wait is accepted", || executor.request().execute_any(|| ()).try_send().is_ok());
    drop(abandoned_future);
    assert_eq!(shutdown_and_verify(executor).panicked, 0);
}
