//! The sources that a stripe polls, and the queue of those that may have work.
//!
//! A *pass* visits each source in the queue once. A source with a descriptor leaves the queue when a poll finds no
//! work, and returns when the kernel reports the descriptor as readable. So idle descriptors cost a pass nothing.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use super::TimersId;
#[cfg(all(feature = "fd", unix))]
use crate::os::poller::Registration;
use crate::sync::{Doorbell, Signals};
use crate::task::TaskName;

/// Up to this many descriptors are polled without a readiness check, which would put two system calls before each
/// message.
#[cfg(all(feature = "fd", unix))]
const MAX_DIRECT_DESCRIPTORS: usize = 3;

/// The queue is compacted when its stopped sources outnumber the live sources by more than this.
const MAX_EXCESS_STOPPED_SOURCES: usize = 16;

/// Identifies a source, for [`Context::stop_polling`](crate::Context::stop_polling). Dropping it doesn't stop the
/// source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourceId {
    token: usize,
    owner_id: TimersId,
}

type PollFn<S> = dyn FnMut(&mut S) -> bool;

pub(crate) struct Source<S> {
    /// Identifies the source within its stripe, and to the poller. It is never reused.
    token: usize,
    pub name: &'static TaskName,
    poll_fn: RefCell<Box<PollFn<S>>>,
    /// False for a descriptor whose latest poll found no work, until the kernel reports it as readable.
    may_have_work: Cell<bool>,
    is_queued: Cell<bool>,
    #[cfg(all(feature = "fd", unix))]
    registration: Cell<Option<Registration>>,
    has_descriptor: bool,
}

impl<S> Source<S> {
    /// Returns whether the source found work.
    pub fn poll(&self, state: &mut S) -> bool {
        let found_work = self.poll_fn.borrow_mut()(state);
        self.may_have_work.set(found_work || !self.has_descriptor);
        found_work
    }
}

pub(crate) struct Sources<S> {
    by_token: RefCell<BTreeMap<usize, Rc<Source<S>>>>,
    /// The tokens of the sources that may have work. Those of stopped sources stay until they reach the front, or
    /// outnumber the live sources.
    queue: RefCell<VecDeque<usize>>,
    /// The tokens of the sources that have a descriptor.
    descriptor_tokens: RefCell<BTreeSet<usize>>,
    last_token: Cell<usize>,
    owner_id: TimersId,
    doorbell: Arc<Doorbell>,
}

impl<S> Sources<S> {
    pub(super) fn new(owner_id: TimersId, doorbell: Arc<Doorbell>) -> Self {
        Self {
            by_token: RefCell::default(),
            queue: RefCell::default(),
            descriptor_tokens: RefCell::default(),
            last_token: Cell::new(0),
            owner_id,
            doorbell,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_token.borrow().is_empty()
    }

    pub fn has_descriptors(&self) -> bool {
        !self.descriptor_tokens.borrow().is_empty()
    }

    /// A source without a descriptor cannot wake a parked worker.
    pub fn has_source_without_descriptor(&self) -> bool {
        self.by_token.borrow().len() > self.descriptor_tokens.borrow().len()
    }

    pub fn add<F: FnMut(&mut S) -> bool + 'static>(&self, poll_fn: F) -> SourceId {
        self.insert_source(self.create_source(poll_fn))
    }

    #[cfg(all(feature = "fd", unix))]
    pub fn add_with_descriptor<F: FnMut(&mut S) -> bool + 'static>(
        &self,
        descriptor: std::os::fd::BorrowedFd<'_>,
        poll_fn: F,
    ) -> std::io::Result<SourceId> {
        let source = Source { has_descriptor: true, ..self.create_source(poll_fn) };
        let registration = self.doorbell.get_or_create_poller()?.register(descriptor, source.token)?;
        source.registration.set(Some(registration));
        Ok(self.insert_source(source))
    }

    fn create_source<F: FnMut(&mut S) -> bool + 'static>(&self, poll_fn: F) -> Source<S> {
        self.last_token.set(self.last_token.get() + 1);
        Source {
            token: self.last_token.get(),
            name: const { &TaskName::of::<F>() },
            poll_fn: RefCell::new(Box::new(poll_fn)),
            may_have_work: Cell::new(true),
            is_queued: Cell::new(true),
            #[cfg(all(feature = "fd", unix))]
            registration: Cell::new(None),
            has_descriptor: false,
        }
    }

    fn insert_source(&self, source: Source<S>) -> SourceId {
        let id = SourceId { token: source.token, owner_id: self.owner_id };
        if source.has_descriptor {
            self.descriptor_tokens.borrow_mut().insert(id.token);
        }
        let mut by_token = self.by_token.borrow_mut();
        let mut queue = self.queue.borrow_mut();
        if queue.len() > 2 * by_token.len() + MAX_EXCESS_STOPPED_SOURCES {
            queue.retain(|token| by_token.contains_key(token));
        }
        by_token.insert(id.token, Rc::new(source));
        queue.push_back(id.token);
        self.doorbell.notify(Signals::TIMERS);
        id
    }

    /// Returns whether `id` was a live source of this stripe.
    pub fn remove(&self, id: SourceId) -> bool {
        if id.owner_id != self.owner_id {
            return false;
        }
        let Some(_source) = self.by_token.borrow_mut().remove(&id.token) else { return false };
        self.descriptor_tokens.borrow_mut().remove(&id.token);

        // The descriptor is deregistered immediately, even if the source is running and so outlives this call.
        #[cfg(all(feature = "fd", unix))]
        _source.registration.take();
        true
    }

    pub fn take_all(&self) -> Vec<Rc<Source<S>>> {
        self.descriptor_tokens.take();
        self.queue.take();
        self.by_token.take().into_values().collect()
    }

    /// Queues the descriptors that may be readable. It must be called before each pass. If `has_fresh_events`, the
    /// worker has just parked on the poller, so this makes no system call.
    #[cfg(all(feature = "fd", unix))]
    pub fn poll_descriptors(&self, has_fresh_events: bool) {
        let polls_directly = self.descriptor_tokens.borrow().len() <= MAX_DIRECT_DESCRIPTORS;
        if polls_directly {
            for &token in self.descriptor_tokens.borrow().iter() {
                self.mark_readable(token);
            }
        }
        let Ok(poller) = self.doorbell.get_or_create_poller() else { return };
        if !has_fresh_events {
            if polls_directly {
                return;
            }
            poller.wait(std::time::Duration::ZERO);
        }
        poller.take_ready_tokens(|token| self.mark_readable(token));
    }

    #[cfg(all(feature = "fd", unix))]
    fn mark_readable(&self, token: usize) {
        if let Some(source) = self.by_token.borrow().get(&token) {
            source.may_have_work.set(true);
            if !source.is_queued.replace(true) {
                self.queue.borrow_mut().push_back(token);
            }
        }
    }

    /// Returns the next source of the pass that may have work, or `None` at the end of the pass.
    ///
    /// `cursor` is zero between passes, and otherwise one more than the number of queue entries that the pass has not
    /// visited. Sources that are added during a pass wait for the next one, so every pass ends.
    pub fn advance_pass(&self, cursor: &mut usize) -> Option<Rc<Source<S>>> {
        let by_token = self.by_token.borrow();
        let mut queue = self.queue.borrow_mut();
        if *cursor == 0 {
            *cursor = queue.len() + 1;
        }
        while *cursor > 1
            && let Some(token) = queue.pop_front()
        {
            *cursor -= 1;
            let Some(source) = by_token.get(&token) else { continue };
            if source.may_have_work.get() {
                queue.push_back(token);
                return Some(Rc::clone(source));
            }
            source.is_queued.set(false);
        }
        *cursor = 0;
        None
    }
}

#[cfg(all(test, feature = "fd", unix))]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixDatagram;

    use super::*;

    /// Returns the tokens of the sources that were polled.
    fn run_pass(sources: &Sources<()>) -> Vec<usize> {
        let has_fresh_events = false;
        sources.poll_descriptors(has_fresh_events);
        let mut cursor = 0;
        let mut polled_tokens = Vec::new();
        while let Some(source) = sources.advance_pass(&mut cursor) {
            source.poll(&mut ());
            polled_tokens.push(source.token);
        }
        polled_tokens
    }

    #[test]
    fn a_pass_visits_only_the_descriptors_that_have_become_readable() {
        let sources = Sources::<()>::new(TimersId(0), Arc::default());
        let socket_pairs = Vec::from_iter((0..50).map(|_| UnixDatagram::pair().unwrap()));
        let mut ids = Vec::new();
        for (receiver, _) in &socket_pairs {
            ids.push(sources.add_with_descriptor(receiver.as_fd(), |()| false).unwrap());
        }
        assert_eq!(run_pass(&sources).len(), 50);
        assert_eq!(run_pass(&sources).len(), 0);
        assert_eq!(sources.queue.borrow().len(), 0);

        let (_, sender) = &socket_pairs[7];
        sender.send(b"x").unwrap();
        assert_eq!(run_pass(&sources), [ids[7].token]);
        assert_eq!(sources.queue.borrow().len(), 1);
    }
}
