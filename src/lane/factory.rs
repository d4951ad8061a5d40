//! The typed interface to a registry, which guarantees that both ends of a lane agree on the type of the state.

use std::marker::PhantomData;
use std::sync::Arc;

use super::reader::Reader;
use super::registry::{LaneRegistry, LaneSpec};
use super::writer::Writer;
use crate::sync::Doorbell;

/// A registry whose stripe has a state of type `S`. Every writer and reader of the registry's lanes is created here, so
/// all of them have the same `S`.
pub(crate) struct LaneFactory<S> {
    registry: Arc<LaneRegistry>,
    state: PhantomData<fn(&mut S)>,
}

impl<S> LaneFactory<S> {
    pub fn new(spec: LaneSpec, doorbell: Arc<Doorbell>) -> Self {
        Self { registry: Arc::new(LaneRegistry::new(spec, doorbell)), state: PhantomData }
    }

    pub fn get_registry(&self) -> &Arc<LaneRegistry> {
        &self.registry
    }

    /// Returns a writer whose lane is already open, with its memory prefaulted.
    pub(super) fn create_eager_writer(&self) -> Writer<S> {
        let mut writer = self.create_lazy_writer(None);
        writer.open_eagerly();
        writer
    }

    /// Returns a writer that opens its lane at its first task. `owner_id` identifies the thread whose handles use it.
    pub(super) fn create_lazy_writer(&self, owner_id: Option<usize>) -> Writer<S> {
        Writer::new(Arc::clone(&self.registry), owner_id)
    }

    /// Returns the readers of the lanes opened since the previous call. A lane's first submit notifies the doorbell.
    pub fn take_new_readers(&self) -> impl Iterator<Item = Reader<S>> + use<S> {
        self.registry.new_readers.take_all().map(Reader::new)
    }

    /// Returns whether the lane of `reader` has memory that counts against the overflow budget.
    pub fn has_overflow_memory(&self, reader: &mut Reader<S>) -> bool {
        reader.has_memory_from(&self.registry.budgets.overflow)
    }

    /// Retires the lane of `reader` if it is abandoned, empty, and not being taken over. If this returns `true`, the
    /// caller must drop `reader`.
    pub fn try_retire(&self, reader: &mut Reader<S>) -> bool {
        let is_retired = reader.try_retire(&self.registry.statuses);
        if is_retired {
            self.registry.remove_lane();
        }
        is_retired
    }
}

impl<S> Clone for LaneFactory<S> {
    fn clone(&self) -> Self {
        Self { registry: Arc::clone(&self.registry), state: PhantomData }
    }
}
