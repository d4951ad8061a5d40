//! A task with a slice of bytes, which is copied into the lane after it.

use super::capacity::FullPolicy;
use super::key::Key;
use super::lane_source::{LaneSource, LanesWithBytes};
use super::request::Shape;
use super::submitter::Submitter;
use crate::error::{Error, SubmitError};
use crate::task::Task;

struct BytesTask<F>(F);

impl<S, F: FnOnce(&mut S, &[u8]) + Send + 'static> Task<S> for BytesTask<F> {
    type Closure = F;
    const TAKES_BYTES: bool = true;

    fn run(self, state: &mut S) {
        self.run_with_bytes(state, &[]);
    }

    #[inline(always)]
    fn run_with_bytes(self, state: &mut S, bytes: &[u8]) {
        (self.0)(state, bytes);
    }

    fn into_closure(self) -> F {
        self.0
    }
}

/// The shape of [`execute_with_bytes`](crate::Producer::execute_with_bytes).
pub struct WithBytes<'a, K, F> {
    pub(super) key: K,
    pub(super) bytes: &'a [u8],
    pub(super) closure: F,
}

impl<S: 'static, K: Key, F: FnOnce(&mut S, &[u8]) + Send + 'static> Shape<S> for WithBytes<'_, K, F> {
    type Output = Result<(), SubmitError<F>>;

    #[inline(always)]
    fn send(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>, policy: FullPolicy) -> Self::Output {
        let Self { key, bytes, closure } = self;
        let limit = submitter.factories.get_max_payload_bytes::<BytesTask<F>>();
        if bytes.len() > limit {
            return Err(submitter.reject_unrouted(make_length_error(bytes.len(), limit), closure));
        }
        let address = lanes.compute_address(&key);
        let lanes = LanesWithBytes { lanes, bytes };
        submitter.send_routed(lanes, address, BytesTask(closure), policy, move |_, sample| key.encode_key(sample))
    }

    async fn send_async(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>) -> Self::Output {
        let Self { key, bytes, closure } = self;
        let limit = submitter.factories.get_max_payload_bytes::<BytesTask<F>>();
        if bytes.len() > limit {
            return Err(submitter.reject_unrouted(make_length_error(bytes.len(), limit), closure));
        }
        let address = lanes.compute_address(&key);
        let lanes = LanesWithBytes { lanes, bytes };
        submitter.send_routed_async(lanes, address, BytesTask(closure), move |_, sample| key.encode_key(sample)).await
    }
}

#[cold]
fn make_length_error(length: usize, limit: usize) -> Error {
    Error::new_invalid(format!(
        "payload of {length} bytes exceeds the limit of {limit}; increase `lane_bytes`, \
         of which a task can use an eighth"
    ))
}
