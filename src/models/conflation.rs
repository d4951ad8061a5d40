//! A model of the conflating slot, in which a stripe takes values while the sender replaces them.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::mpsc;

use super::fixture::{check_model, spawn};
use crate::sync::slot::{Claim, Proxy, Sender};

/// A value that owns heap memory. loom checks that the write to that memory happens before the receiver's read.
struct TrackedValue(Arc<UnsafeCell<u8>>);

#[allow(unsafe_code)]
impl TrackedValue {
    fn new(id: u8) -> Self {
        let cell = UnsafeCell::new(0);
        // SAFETY: no other thread can access `cell` yet.
        cell.with_mut(|pointer| unsafe { *pointer = id });
        Self(Arc::from(cell))
    }

    fn read_id(&self) -> u8 {
        // SAFETY: loom fails the model if this read is a data race.
        self.0.with(|pointer| unsafe { *pointer })
    }
}

// SAFETY: as in `read_id`.
#[allow(unsafe_code)]
unsafe impl Send for TrackedValue {}

enum Delivery {
    Claim(Claim<TrackedValue, ()>),
    Proxy(Proxy<TrackedValue, ()>),
}

#[test]
fn slot_delivers_or_returns_each_value_once_and_delivers_the_last() {
    check_model(|| {
        // `None` ends the stripe's thread.
        let (delivery_sender, delivery_receiver) = mpsc::channel::<Option<Delivery>>();
        let stripe_thread = spawn(move || {
            let mut delivered_ids = Vec::new();
            while let Some(delivery) = delivery_receiver.recv().unwrap() {
                let delivered_id = match delivery {
                    Delivery::Claim(claim) => claim.take_value(|value, ()| value.read_id()),
                    Delivery::Proxy(proxy) => proxy.take_value(|value, ()| value.read_id()),
                };
                delivered_ids.extend(delivered_id);
            }
            delivered_ids
        });

        let mut slot = Sender::new(());
        let mut replaced_ids = Vec::new();
        for id in 1..=4 {
            if id == 3 {
                delivery_sender.send(Some(Delivery::Proxy(slot.make_proxy()))).unwrap();
            }
            match slot.replace(TrackedValue::new(id)) {
                Ok(replaced_value) => replaced_ids.push(replaced_value.read_id()),
                Err(value) => delivery_sender.send(Some(Delivery::Claim(slot.put(value)))).unwrap(),
            }
        }
        delivery_sender.send(None).unwrap();

        let delivered_ids = stripe_thread.join().unwrap();
        assert!(delivered_ids.is_sorted());
        assert_eq!(delivered_ids.last(), Some(&4));
        let mut all_ids = [replaced_ids, delivered_ids].concat();
        all_ids.sort_unstable();
        assert_eq!(all_ids, [1, 2, 3, 4]);
    });
}
