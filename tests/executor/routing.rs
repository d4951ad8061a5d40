use striped_executor::{At, ErrorKind, Routing};

use crate::support::*;

#[test]
fn task_runs_on_the_stripe_selected_by_its_key_or_index() {
    let executor = create_builder(5).build_with(|stripe| stripe).unwrap();
    for key in 0..50_u16 {
        assert_eq!(executor.submit(u64::from(key), |stripe| *stripe).unwrap().wait().unwrap(), executor.stripe_of(key));
        assert_eq!(executor.submit(At(key.into()), |stripe| *stripe).unwrap().wait().unwrap(), usize::from(key) % 5);
    }
    assert_eq!(executor.stripe_of("XBT/CHF"), executor.urgent().stripe_of(String::from("XBT/CHF")));
}

#[test]
fn table_routing_assigns_keys_round_robin_and_rejects_keys_beyond_max_keys() {
    let executor = create_builder(3).routing(Routing::Table { max_keys: 7 }).build_with(|stripe| stripe).unwrap();
    for _ in 0..2 {
        let mut producer = executor.producer();
        let stripes = ["g", "a", "c", "x", "b", "q", "z"]
            .map(|key| producer.submit(key, |stripe| *stripe).unwrap().wait().unwrap());
        assert_eq!(stripes, [0, 1, 2, 0, 1, 2, 0]);
    }
    let rejection = executor.execute("one more", |stripe| *stripe = 9).unwrap_err();
    assert_eq!(rejection.kind(), ErrorKind::TooManyKeys);
    assert!(rejection.to_string().contains("`max_keys`"));
    assert_eq!(executor.try_stripe_of("one more").unwrap_err().kind(), ErrorKind::TooManyKeys);
    executor.execute_at(1, rejection.into_task()).unwrap();
    assert_eq!(shutdown_and_verify(executor).rejected, 1);
}

#[test]
fn threads_that_race_to_add_keys_agree_on_their_stripes() {
    let executor = create_builder(4).routing(Routing::Table { max_keys: 4000 }).build().unwrap();
    let route_keys = || Vec::from_iter((0..4000).map(|key| executor.stripe_of(key)));
    let assignments =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(route_keys)).map(|thread| thread.join().unwrap()));
    assert!(assignments.iter().all(|assignment| *assignment == Vec::from_iter((0..4000).map(|key| key % 4))));
}

#[test]
fn a_dedicated_stripe_gets_no_other_key_and_no_unordered_task() {
    for routing in [Routing::Hash, Routing::Table { max_keys: 300 }] {
        let executor = create_builder(3).routing(routing).dedicate("orders", 1).build().unwrap();
        for key in 0..300 {
            executor.execute(key, |()| ()).unwrap();
            executor.execute_any(|| ()).unwrap();
        }
        executor.execute("orders", |()| ()).unwrap();
        executor.flush().unwrap();
        let completed = Vec::from_iter(executor.stats().stripes.iter().map(|stripe| stripe.completed));
        assert_eq!(completed[1], 1, "{completed:?}");
        assert!(completed[0] > 100, "{completed:?}");
        assert!(completed[2] > 100, "{completed:?}");
    }
}
