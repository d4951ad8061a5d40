//! A lane's memory: blocks that circulate between the writer and the reader through two `rtrb` queues.
//!
//! ```text
//!            filled: the blocks that hold records, oldest first
//! RingWriter -------------------------------------------------------> RingReader
//!            <-------------------------------------------------------
//!            spare: the blocks that have been read
//! ```
//!
//! The writer sends a block when it *starts* to write to it, and the reader returns the block when it reaches its
//! end-of-block marker. In between, the records' headers show how far the block is filled. The stripe therefore detects
//! and reads a task in one cache line, whereas a separate write index would need a second line.
//!
//! The circulating blocks form a *set*, which is one allocation. A lane starts with no set, and allocates a small one
//! for its first task. Whenever it has no free block, or fills blocks at a high rate, it switches to a set eight times
//! as large, up to its full size. Beyond that size, a lane that may grow allocates *extra* blocks, which are freed once
//! they have been read. The writer allocates all this memory and the reader owns it, so the stripe can free it without
//! the cooperation of the producer's thread.
//!
//! Capacity is counted in bytes instead of blocks, so that each finished task frees some. The writer may be ahead of
//! the reader by the lane's size minus one block, because the block that is being read cannot be reused yet.

mod reader;
mod writer;

use std::ops::Range;
use std::sync::Arc;

pub(super) use reader::RingReader;
pub(super) use writer::{BlockRequest, RingWriter};

use crate::admission::{BudgetedMemory, MemoryBudget};
use crate::os::memory::Backing;
use crate::task::Word;

/// Two blocks, each of which can hold the largest inline record.
pub(crate) const MIN_LANE_BYTES: usize = 2 * MIN_BLOCK_BYTES;
pub(crate) const MAX_LANE_BYTES: usize = 1 << 30;

pub(super) const CACHE_LINE_WORDS: usize = 8;
const CACHE_LINE_BYTES: usize = CACHE_LINE_WORDS * size_of::<Word>();
const MIN_BLOCK_BYTES: usize = 9 * CACHE_LINE_BYTES;
const FIRST_SET_BYTES: usize = 2048;
const MAX_BLOCKS_PER_SET: usize = 8;

/// The size and the backing of a lane's memory.
#[derive(Clone, Copy)]
pub(crate) struct RingSpec {
    /// The size of the largest set.
    pub lane_bytes: usize,
    /// Greater than `lane_bytes` if a full lane may grow.
    pub max_bytes: usize,
    pub backing: Backing,
}

/// The size and the number of a lane's extra blocks.
struct GrowthPolicy {
    /// The size of an extra block is the backlog divided by this number.
    backlog_divisor: u64,
    /// Enough blocks for the backlog to reach any size at that rate of growth.
    max_extra_blocks: usize,
}

impl RingSpec {
    /// Returns the number of bytes by which the writer may be ahead of the reader.
    pub(super) fn compute_capacity(&self) -> u64 {
        let SetLayout { block_count, block_bytes } = SetLayout::new(self.lane_bytes);
        (self.max_bytes - self.lane_bytes + (block_count - 1) * block_bytes) as u64
    }

    /// Returns the size of a block of the full-size set.
    pub(super) fn get_block_bytes(&self) -> usize {
        SetLayout::new(self.lane_bytes).block_bytes
    }

    /// Returns the size of the set that follows one of `set_bytes`, or of the first set if `set_bytes` is zero.
    pub(super) fn compute_next_set_bytes(&self, set_bytes: usize) -> usize {
        let next_set_bytes = (8 * set_bytes).max(FIRST_SET_BYTES);
        if 2 * next_set_bytes > self.lane_bytes { self.lane_bytes } else { next_set_bytes }
    }

    pub(super) fn get_set_backing(&self, set_bytes: usize) -> Backing {
        if set_bytes == self.lane_bytes { self.backing } else { self.backing.to_short_lived(set_bytes) }
    }

    /// Returns the sizes of all sets, in ascending order.
    fn iter_set_sizes(&self) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(self.compute_next_set_bytes(0)), |&set_bytes| {
            (set_bytes < self.lane_bytes).then(|| self.compute_next_set_bytes(set_bytes))
        })
    }

    fn can_grow(&self) -> bool {
        self.max_bytes > self.lane_bytes
    }

    fn get_growth_policy(&self) -> GrowthPolicy {
        if self.can_grow() {
            GrowthPolicy { backlog_divisor: 8, max_extra_blocks: 192 }
        } else {
            GrowthPolicy { backlog_divisor: 2, max_extra_blocks: 48 }
        }
    }
}

/// The division of a set into blocks.
struct SetLayout {
    block_count: usize,
    block_bytes: usize,
}

impl SetLayout {
    fn new(set_bytes: usize) -> Self {
        let block_count = (set_bytes / MIN_BLOCK_BYTES).min(MAX_BLOCKS_PER_SET);
        Self { block_count, block_bytes: set_bytes / block_count / CACHE_LINE_BYTES * CACHE_LINE_BYTES }
    }
}

/// The memory budgets that the lanes of one registry share.
pub(super) struct Budgets {
    pub lanes: Arc<MemoryBudget>,
    /// For the memory that submits which cannot wait allocate when a lane is full.
    pub overflow: Arc<MemoryBudget>,
}

/// The start of a block. Sending it through a queue transfers the use of the block to the receiver.
#[derive(Clone, Copy)]
struct BlockAddress(*mut Word);

// SAFETY: it points to heap or mapped memory, which any thread may access.
unsafe impl Send for BlockAddress {}

/// An element of the `filled` queue.
pub(super) struct Block {
    start: BlockAddress,
    /// The allocation, if this is an extra block or the first use of the first block of a set.
    memory: Option<Box<BudgetedMemory>>,
    block_bytes: u32,
    /// The size of the block's set, which distinguishes it from the lane's earlier sets. Zero for an extra block.
    set_bytes: u32,
}

impl Block {
    fn new(start: *mut u8, block_bytes: usize, set_bytes: usize, memory: Option<Box<BudgetedMemory>>) -> Self {
        Self { start: BlockAddress(start.cast()), memory, block_bytes: block_bytes as u32, set_bytes: set_bytes as u32 }
    }

    pub fn as_ptr_range(&self) -> Range<*mut Word> {
        self.start.0..self.start.0.wrapping_byte_add(self.block_bytes as usize)
    }

    /// Returns whether the block owns an allocation that counts against `budget`.
    pub fn has_memory_from(&self, budget: &Arc<MemoryBudget>) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.is_reserved_from(budget))
    }

    pub fn is_extra(&self) -> bool {
        self.set_bytes == 0
    }
}

/// An element of the `spare` queue: a block of a set that has been read and can be reused.
struct SpareBlock {
    start: BlockAddress,
    set_bytes: u32,
}

/// Returns the two ends of a ring that has no blocks yet.
pub(super) fn create_ring(spec: RingSpec) -> (RingWriter, RingReader) {
    assert!(
        (MIN_LANE_BYTES..=MAX_LANE_BYTES).contains(&spec.lane_bytes),
        "`lane_bytes` is {}, outside {MIN_LANE_BYTES}..={MAX_LANE_BYTES}",
        spec.lane_bytes
    );
    let set_count = spec.iter_set_sizes().count();
    let set_block_count = spec.iter_set_sizes().map(|set_bytes| SetLayout::new(set_bytes).block_count).sum();
    let max_block_count = set_block_count + spec.get_growth_policy().max_extra_blocks;
    let (filled_producer, filled_consumer) = rtrb::RingBuffer::new(max_block_count);
    let (spare_producer, spare_consumer) = rtrb::RingBuffer::new(set_block_count);
    let writer = RingWriter::new(filled_producer, spare_consumer, spec);
    let reader = RingReader::new(filled_consumer, spare_producer, set_count);
    (writer, reader)
}
