//! The state of an open lane's writer that the fast path does not need: its ring, and its current block.

use crate::admission::{BudgetShare, CheckpointMarker};
use crate::lane::header::Header;
use crate::lane::registry::LaneRegistry;
use crate::lane::ring::RingWriter;
use crate::lane::status::LaneStatus;
use crate::os::Ticks;
use crate::task::Word;

/// The write end of an open lane. A *position* is a byte offset in the sequence of all blocks that the lane has used.
pub(in crate::lane) struct LaneTail {
    pub(super) ring: RingWriter,
    /// The start of the current block, or the sentinel if the lane has no memory.
    pub(super) block_start: *mut Word,
    pub(super) block_bytes: u64,
    /// The position of `block_start`.
    pub(super) block_position: u64,
    pub(super) is_extra_block: bool,
    /// The read position that the writer loaded most recently.
    pub(super) cached_read_position: u64,
    /// When the writer last requested a block. It is zero once the lane has its full size.
    pub(super) block_requested_at: Ticks,
    pub checkpoint_marker: CheckpointMarker,
}

// SAFETY: `block_start` points into the lane's memory or status, which any thread may access.
unsafe impl Send for LaneTail {}

impl LaneTail {
    /// Returns the tail of an empty lane that has no memory. Its next block will be linked from `sentinel`.
    pub fn from_sentinel(ring: RingWriter, sentinel: *mut Word, position: u64) -> Self {
        Self {
            ring,
            block_start: sentinel,
            block_bytes: 0,
            block_position: position,
            is_extra_block: false,
            cached_read_position: position,
            block_requested_at: Ticks::ZERO,
            checkpoint_marker: CheckpointMarker::default(),
        }
    }

    /// Returns the position of `address`, which must be in the current block.
    pub(super) fn get_position(&self, address: *mut Word) -> u64 {
        self.block_position + (address.addr() - self.block_start.addr()) as u64
    }

    /// Ends the current block at `cursor`, and makes the prepared block the current one. Returns the new cursor.
    ///
    /// # Safety
    /// `cursor` is the lane's empty header, and the stripe cannot free the lane's memory during the call.
    pub unsafe fn start_block(&mut self, cursor: *mut Word) -> *mut Word {
        let current_block = self.block_start..self.block_start.wrapping_byte_add(self.block_bytes as usize);
        debug_assert!(cursor == self.block_start || current_block.contains(&cursor));
        // SAFETY: the caller guarantees that `cursor` is a header in allocated memory.
        debug_assert!(cfg!(striped_loom) || unsafe { Header::load(cursor) } == Header::EMPTY);

        let block = self.ring.get_prepared_block();
        let addresses = block.as_ptr_range();
        let is_extra_block = block.is_extra();
        self.ring.send_prepared_block();
        // SAFETY: the reader does not access the new block until the end-of-block marker is published. The caller
        // guarantees that `cursor` is a header, and that both blocks stay allocated.
        unsafe {
            Header::clear(addresses.start);
            Header::from_next_block(addresses.start).publish(cursor);
        }
        self.block_position += self.block_bytes;
        self.is_extra_block = is_extra_block;
        self.block_start = addresses.start;
        self.block_bytes = (addresses.end.addr() - addresses.start.addr()) as u64;
        addresses.start
    }
}

/// The tail of a lane whose writer has been dropped, which another writer can take over.
pub(in crate::lane) struct AbandonedTail {
    pub(super) tail: LaneTail,
    /// The offset of the writer's cursor from `tail.block_start`, in bytes.
    pub(super) cursor_offset: usize,
    /// Identifies the thread whose handles used the writer. It is `None` for the writer of a `Producer`.
    pub owner_id: Option<usize>,
}

impl AbandonedTail {
    /// Returns whether a checkpoint may have a gate in the lane, behind which a new writer's inside submits would be blocked.
    pub fn may_be_gated(&self, status: &LaneStatus) -> bool {
        status.get_finished_count() < self.tail.checkpoint_marker.gated_until_count
    }
    /// Returns whether this lane has its full size, or a new lane could not be allocated at its full size either.
    pub fn is_as_large_as_new_lane(&self, registry: &LaneRegistry) -> bool {
        self.tail.ring.is_full_size()
            || registry.budgets.lanes.get_available_bytes(BudgetShare::ThreeQuarters) < registry.spec.ring.lane_bytes
    }
}
