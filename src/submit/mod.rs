//! Task submission: producers, handles, and the routing of keys to stripes.

#![allow(private_bounds, private_interfaces, reason = "the sealed trait `Shape` takes internal types")]

mod batch;
mod broadcast;
mod bytes;
mod calls;
mod capacity;
mod checkpoint;
mod delayed;
mod flush;
mod handle;
mod hash;
mod keep_warm;
mod key;
mod lane_source;
mod latest;
mod multi;
mod ordered;
mod producer;
mod promise;
mod rejection;
mod reply;
mod reply_polling;
mod request;
mod router;
mod slow_path;
mod submitter;
mod table;
#[cfg(all(test, not(striped_loom)))]
mod tests;
mod unordered;
mod update;

pub use batch::Batch;
pub(crate) use checkpoint::start_checkpoint;
pub use handle::Handle;
pub(crate) use hash::hash_key;
pub use key::{Ahead, At, Key, KeyFor};
pub use latest::Latest;
pub use multi::States;
pub use ordered::{OrderedReceiver, OrderedSender};
pub use producer::Producer;
pub use reply::{Replies, Reply};
pub use request::{Request, RequestBuilder};
pub(crate) use router::Router;
pub(crate) use submitter::Submitter;
pub(crate) use table::{RoutingTable, make_stripe_index_error};
