//! Lanes: single-producer, single-consumer queues that carry closures of any type and size to one stripe.
//!
//! A [`Writer`] and a [`Reader`] are the two ends of a lane. Both are created by a [`LaneFactory`], which fixes the
//! type of the state that the tasks take. A stripe's lanes are tracked by its [`LaneRegistry`], and notify the stripe
//! through its doorbell.
#![allow(unsafe_code)]

mod capacity;
mod factory;
mod header;
mod reader;
mod record;
mod registry;
mod ring;
mod stamp;
mod status;
mod status_table;
mod thread_lanes;
mod writer;

#[cfg(all(test, not(striped_loom)))]
mod tests;

pub(crate) use capacity::{CapacityWatch, LaneOverflow};
pub(crate) use factory::LaneFactory;
pub(crate) use reader::{Barrier, Head, Reader, TimeSlice};
pub(crate) use registry::{LaneRegistry, LaneSpec};
pub(crate) use ring::{MAX_LANE_BYTES, MIN_LANE_BYTES, RingSpec};
pub(crate) use stamp::Stamp;
pub(crate) use status::LaneStatus;
pub(crate) use thread_lanes::{LaneFactories, ThreadLanes, drop_closed_lanes};
pub(crate) use writer::Writer;
