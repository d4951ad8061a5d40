use std::time::Duration;

use striped_executor::{Builder, ErrorKind, Executor, Handle, Producer, Reply, Routing, Timing, WhenFull};

use crate::support::*;

#[test]
fn invalid_setting_returns_an_error_that_names_it() {
    let cases: Vec<(Builder, &str)> = vec![
        (create_builder(0), "`stripes`"),
        (create_builder(usize::MAX), "`stripes`"),
        (create_builder(1).cores([]), "`cores`"),
        (create_builder(1).cores(0..), "`cores`"),
        (create_builder(1).cores([usize::MAX, usize::MAX]), "`cores`"),
        (create_builder(1).cores([0]).producers(1), "`producers` are for the planner"),
        (create_builder(1).intent(striped_executor::placement::Intent::Node(9)).cores([0]), "`intent`"),
        (create_builder(1).lane_bytes(MIN_LANE_BYTES - 1), "`lane_bytes`"),
        (create_builder(1).lane_bytes(usize::MAX), "`lane_bytes`"),
        (create_builder(1).timing(Timing::Sampled(0)), "`timing`"),
        (create_builder(1).starvation_threshold(Duration::ZERO), "`starvation_threshold`"),
        (create_builder(1).first_reminder_after(Duration::ZERO), "`first_reminder_after`"),
        (create_builder(1).name("a\0b"), "`name`"),
        (create_builder(1).when_full(WhenFull::Grow { max_bytes: 1000 }), "`max_bytes`"),
        (create_builder(1).unordered_capacity(0), "`unordered_capacity`"),
        (create_builder(1).unordered_capacity(usize::MAX), "`unordered_capacity`"),
        (create_builder(1).helpers(std::ops::RangeInclusive::new(3, 2)), "`helpers`"),
        (create_builder(1).helpers(0..=usize::MAX), "`helpers`"),
        (create_builder(1).reserve_for_keyed([1]), "`reserve_for_keyed`"),
        (create_builder(1).routing(Routing::Table { max_keys: 0 }), "`max_keys`"),
        (create_builder(1).routing(Routing::Table { max_keys: usize::MAX }), "`max_keys`"),
        (create_builder(1).dedicate("a", 0), "`dedicate` leaves"),
        (create_builder(2).dedicate("a", 2), "`dedicate` names"),
        (create_builder(3).dedicate("a", 0).dedicate("a", 1), "`dedicate` gives"),
    ];
    for (builder, expected_text) in cases {
        let error = builder.build().unwrap_err();
        assert!(error.to_string().contains(expected_text), "{error}");
    }
}

#[test]
fn duration_max_is_accepted() {
    let builder =
        create_builder(1).starvation_threshold(Duration::MAX).idle(striped_executor::Idle::SpinThenPark(Duration::MAX));
    let executor =
        builder.helpers(0..=1).helper_keep_alive(Duration::MAX).first_reminder_after(Duration::MAX).build().unwrap();
    executor.execute_timeout(0, Duration::MAX, |()| ()).unwrap();
    let mut reply = executor.submit(0, |()| std::thread::sleep(ms(5))).unwrap();
    reply.wait_timeout(Duration::MAX).unwrap();
    executor.flush_timeout(Duration::MAX).unwrap();
    assert_eq!(verify_report(executor.shutdown_timeout(Duration::MAX).unwrap()).completed, 2);
}

#[test]
fn state_is_built_on_its_named_thread_and_need_not_be_send() {
    fn assert_send_sync<T: Send + Sync>() {}
    fn assert_send<T: Send>() {}
    type NotSend = std::rc::Rc<String>;
    assert_send_sync::<Executor<NotSend>>();
    assert_send_sync::<Handle<NotSend>>();
    assert_send::<Producer<NotSend>>();
    assert_send::<Reply<u8>>();

    let get_thread_name = |_| NotSend::new(std::thread::current().name().unwrap().to_owned());
    let executor = create_builder(2).name("a-very-long-pool-name").build_with(get_thread_name).unwrap();
    assert_eq!(executor.broadcast(|name| name.to_string()).wait().unwrap(), ["a-very-long-p-0", "a-very-long-p-1"]);
    shutdown_and_verify(executor);
}

#[test]
fn rejection_converts_to_anyhow_error_even_if_the_task_is_not_sync() {
    let executor = create_builder(1).build().unwrap();
    executor.close();
    let not_sync = std::cell::Cell::new(1);
    let rejection = executor.execute(0, move |()| not_sync.set(2)).unwrap_err();
    assert_eq!(rejection.kind(), ErrorKind::Closed);
    assert_eq!(
        anyhow::Error::from(rejection).to_string(),
        "task rejected: stripe: stripe 0: the executor is shut down"
    );
}

#[test]
fn the_stack_size_is_honoured() {
    #[inline(never)]
    fn use_six_megabytes(depth: u32) -> u8 {
        let page = std::hint::black_box([1_u8; 65_536]);
        if depth == 0 { page[0] } else { use_six_megabytes(depth - 1) & std::hint::black_box(&page)[1] }
    }
    let executor = create_builder(1).stack_bytes(64 << 20).build().unwrap();
    assert_eq!(executor.submit(0, |()| use_six_megabytes(96)).unwrap().wait().unwrap(), 1);
}
