//! An unbounded multi-producer, single-consumer queue for infrequent messages, such as a new lane or a repair request.
//!
//! It is a linked stack, which the receiver detaches in one swap. A sender links its node with a single
//! compare-and-swap, so a preempted sender blocks no other thread. In the common channel implementations, the receiver
//! must wait for a sender that has claimed a slot and not yet written it.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::primitives::AtomicPtr;

struct Node<T> {
    value: T,
    /// The node that was posted before this one, or null.
    next: *mut Node<T>,
}

pub(crate) struct Mailbox<T> {
    /// The node that was posted last, or null.
    head: AtomicPtr<Node<T>>,
    marker: PhantomData<T>,
}

// SAFETY: a value is never shared. One thread moves it in, and one thread moves it out.
unsafe impl<T: Send> Sync for Mailbox<T> {}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { head: AtomicPtr::new(ptr::null_mut()), marker: PhantomData }
    }
}

impl<T> Mailbox<T> {
    pub fn post(&self, value: T) {
        let node = Box::into_raw(Box::new(Node { value, next: ptr::null_mut() }));
        // Release: pairs with the Acquire in `take_all`. Every write to `head` is a read-modify-write, so the release
        // sequence makes all earlier nodes visible too.
        self.head.update(Release, Relaxed, |head| {
            // SAFETY: this thread owns `node` until the compare-and-swap succeeds.
            unsafe { (*node).next = head };
            node
        });
    }

    /// Removes all values, and returns them oldest first. Every value whose `post` happened before is included.
    pub fn take_all(&self) -> impl Iterator<Item = T> + use<T> {
        let mut values = Vec::new();
        // Relaxed: this load only avoids the swap when the mailbox is empty.
        let mut node = self.head.load(Relaxed);
        if !node.is_null() {
            // Acquire: pairs with the Release in `post`.
            node = self.head.swap(ptr::null_mut(), Acquire);
        }
        while !node.is_null() {
            // SAFETY: `node` comes from `Box::into_raw` in `post`, and after the swap only this thread can reach it.
            let Node { value, next } = *unsafe { Box::from_raw(node) };
            values.push(value);
            node = next;
        }
        values.into_iter().rev()
    }
}

impl<T> Drop for Mailbox<T> {
    fn drop(&mut self) {
        let _remaining_values = self.take_all();
    }
}
