use std::time::Duration;

use striped_executor::{At, Group, Origin, Simulation, Timing};

use crate::support::*;

#[test]
fn snapshot_includes_every_completed_task_with_one_stripe_blocked_and_one_parked() {
    let executor = create_builder(2).build().unwrap();
    for index in 0..60 {
        executor.execute_at(index, |()| ()).unwrap();
    }
    executor.flush().unwrap();
    let blocker = block_stripe(&executor, 0);
    for _ in 0..200 {
        executor.execute_at(0, |()| ()).unwrap();
    }
    wait_until("stripe 1 has parked", || executor.stats().stripes[1].parks > 0);

    let stats = executor.stats();
    let stats_per_stripe =
        Vec::from_iter(stats.stripes.iter().map(|stripe| (stripe.completed, stripe.queued, stripe.active)));
    assert_eq!(stats_per_stripe, [(30, 200, true), (30, 0, false)]);
    assert_eq!(stats.total.completed, 60);
    assert_eq!(stats.total.queued, 200);
    assert_eq!(stats.total.active, 1);
    assert_eq!(executor.latency().wait.len(), 60);
    assert_eq!(executor.latency().run.len(), 60);
    assert_eq!(executor.stripe_latency(1).run.len(), 30);

    drop(blocker);
    executor.flush().unwrap();
    let stats = executor.stats();
    assert_eq!(stats.total.completed, 261);
    assert_eq!(stats.total.queued, 0);
    assert_eq!(stats.total.active, 0);
    assert_eq!(stats.stripes[0].deepest_backlog, 200);

    // The stripe records its deepest backlog even if no snapshot is taken in the meantime.
    let blocker = block_stripe(&executor, 1);
    for _ in 0..500 {
        executor.execute_at(1, |()| ()).unwrap();
    }
    drop(blocker);
    executor.flush().unwrap();
    assert!((500 - 32..=500).contains(&executor.stats().total.deepest_backlog), "{}", executor.stats());
    shutdown_and_verify(executor);
}

#[test]
fn wait_time_and_run_time_are_recorded_separately_in_nanoseconds() {
    let executor = create_builder(1).build().unwrap();
    let start = std::time::Instant::now();
    let blocker = block_stripe(&executor, 0);
    executor.execute(0, |()| ()).unwrap();
    std::thread::sleep(ms(30));
    drop(blocker);
    executor.flush().unwrap();
    let baseline = executor.latency();
    let bounds = 29_500_000..start.elapsed().as_nanos() as u64 * 101 / 100;
    assert!(bounds.contains(&baseline.wait.max()), "{baseline}");
    assert!(bounds.contains(&baseline.run.max()), "{baseline}");

    executor.execute(0, |()| ()).unwrap();
    executor.flush().unwrap();
    assert_eq!(executor.latency().since(&baseline).run.len(), 1);
    assert_eq!(executor.latency().run.len(), 3);
    let table = baseline.to_string();
    assert!(table.contains("p99.99"), "{table}");
    assert!(table.lines().nth(2).is_some_and(|row| row.starts_with("run") && row.ends_with('s')), "{table}");
}

#[test]
fn timing_can_be_sampled_or_off() {
    for (timing, timed_count) in [(Timing::Every, 200), (Timing::Sampled(10), 20), (Timing::Off, 0)] {
        let executor = create_builder(1).timing(timing).build().unwrap();
        for _ in 0..100 {
            executor.execute(0, |()| ()).unwrap();
            executor.execute_any(|| ()).unwrap();
        }
        executor.flush().unwrap();
        assert_eq!(executor.latency().wait.len(), timed_count);
        assert_eq!(shutdown_and_verify(executor).completed, 200);
    }
}

#[test]
fn the_last_stage_records_the_time_from_the_first_submit() {
    let first = create_builder(2).build().unwrap();
    let last = create_builder(1).build().unwrap();
    let middle_handle = first.handle();
    let last_handle = last.handle();
    let blocker = block_stripe(&first, 0);
    let first_task = move |(): &mut ()| {
        let origin = Origin::of_task();
        let last_task = move |(): &mut ()| assert!(origin.record());
        middle_handle.execute(At(1), move |()| last_handle.execute(0, last_task).unwrap()).unwrap();
    };
    first.execute_at(0, first_task).unwrap();
    std::thread::sleep(ms(20));
    drop(blocker);
    wait_until("the last stage has run", || last.stats().total.completed == 1);
    last.flush().unwrap();
    let times = last.latency().end_to_end;
    assert_eq!(times.len(), 1, "{}", last.latency());
    assert!(times.min() > 19_500_000, "{}", last.latency());
    assert!(!Origin::now().record());
    shutdown_and_verify(first);
    shutdown_and_verify(last);
}

#[test]
fn origin_of_an_untimed_task_is_unknown() {
    let read_origin =
        |(): &mut ()| (Origin::of_task().is_known(), Origin::of_task().elapsed(), Origin::of_task().record());
    let unknown = (false, Duration::MAX, false);
    let known = (true, ms(50), true);
    for (timing, expected) in
        [(Timing::Every, [known; 2]), (Timing::Sampled(2), [known, unknown]), (Timing::Off, [unknown; 2])]
    {
        let simulation = Simulation::new();
        let executor = create_builder(1).timing(timing).simulated(&simulation).build().unwrap();
        let temporary = create_builder(1).simulated(&simulation).build().unwrap();
        let replies = [(); 2].map(|()| executor.submit(0, read_origin).unwrap());
        // Quiescing another executor prevents this one from running while the clock advances.
        Group::new().with(&temporary).quiesce(TEST_TIMEOUT, || simulation.advance(ms(50))).unwrap();
        assert_eq!(replies.map(|reply| reply.wait().unwrap()), expected, "{timing:?}");
    }
}

#[test]
fn origin_is_the_publish_time_for_a_delivery_and_the_deadline_for_a_timer() {
    let simulation = Simulation::new();
    let ages = Log::default();
    let [executor, temporary] = [(); 2].map(|()| create_builder(1).simulated(&simulation).build().unwrap());
    let advance_while_blocked =
        |time| Group::new().with(&temporary).quiesce(TEST_TIMEOUT, || simulation.advance(time)).unwrap();
    let delivery_ages = ages.clone();
    let timer_ages = ages.clone();
    let mut publisher = executor.latest(move |(), _: &u8, _: u8| delivery_ages.push(Origin::of_task().elapsed()));
    publisher.publish(0, 1).unwrap();
    advance_while_blocked(ms(50));
    publisher.publish(0, 2).unwrap();
    executor.execute_after(0, ms(1), move |()| timer_ages.push(Origin::of_task().elapsed())).unwrap();
    advance_while_blocked(ms(3));
    simulation.run_until_idle();
    assert_eq!(ages.to_vec(), [ms(3), ms(2)]);
}

#[test]
fn real_and_simulated_origins_use_only_their_own_clock() {
    let real = Origin::now();
    let simulation = Simulation::new();
    let simulated = Origin::now();
    std::thread::sleep(ms(2));
    assert!((ms(1)..TEST_TIMEOUT).contains(&real.elapsed()));
    assert!(simulated.elapsed().is_zero());
    drop(simulation);
    assert_eq!(simulated.elapsed(), Duration::MAX);
}
