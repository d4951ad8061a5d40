//! Interleavings of a submit with other calls, which the public API cannot force.

use std::time::Duration;

use super::lane_source::LaneSource;
use crate::task::PlainTask;
use crate::{Executor, Idle, Order, Timing};

#[test]
fn a_flush_after_termination_does_not_wait_for_a_submit_that_is_being_rejected() {
    let builder = Executor::builder().stripes(1).idle(Idle::Park).timing(Timing::Off).order(Order::PerProducer);
    let executor = builder.build().unwrap();
    let handle = executor.handle();
    let mut producer = executor.producer();
    producer.execute(0, |()| ()).unwrap();
    executor.shutdown();

    // The fast path increments the lane's count and then sees that the lane is closed. The slow path would undo the
    // increment.
    let (_, mut lanes) = producer.as_parts();
    assert!(lanes.push_fast_path::<_, false>(0, PlainTask(|(): &mut ()| ()), &[], false).is_err());
    assert_eq!(handle.core().stripes[0].count_unfinished(), 1);
    assert_eq!(handle.flush_timeout(Duration::from_secs(10)), Ok(()));
}
