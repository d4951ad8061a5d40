//! The stripe's end of a ring, which owns and frees the blocks.

use std::sync::Arc;

use super::{Block, SpareBlock};
use crate::admission::{BudgetedMemory, MemoryBudget};
use crate::task::Word;

pub(in crate::lane) struct RingReader {
    /// Its first element is the block that is being read.
    filled: rtrb::Consumer<Block>,
    spare: rtrb::Producer<SpareBlock>,
    /// The allocations of the sets whose first block has been read, oldest first.
    sets: Vec<BudgetedMemory>,
}

impl RingReader {
    pub(super) fn new(filled: rtrb::Consumer<Block>, spare: rtrb::Producer<SpareBlock>, set_count: usize) -> Self {
        Self { filled, spare, sets: Vec::with_capacity(set_count) }
    }

    /// Releases the oldest block, whose end-of-block marker has been read, and returns its size in bytes. Also frees
    /// the sets that the writer has left, if `can_free_old_sets` returns `true`.
    pub fn release_block(&mut self, can_free_old_sets: impl FnOnce() -> bool) -> u64 {
        let block = self.filled.pop().expect("a block must be sent before it is written to");
        if !block.is_extra() {
            if let Some(memory) = block.memory {
                self.sets.push(*memory);
            }
            let result = self.spare.push(SpareBlock { start: block.start, set_bytes: block.set_bytes });
            assert!(result.is_ok(), "`spare` must have a slot for every block of every set");
        }
        if self.sets.len() > 1 && can_free_old_sets() {
            self.sets.drain(..self.sets.len() - 1);
        }
        block.block_bytes.into()
    }

    /// For debug assertions: returns whether `address` is in the block that is being read.
    pub fn is_in_current_block(&self, address: *mut Word) -> bool {
        self.filled.peek().is_ok_and(|block| block.as_ptr_range().contains(&address))
    }

    /// Returns whether any of the lane's memory, read or unread, counts against `budget`.
    pub fn has_memory_from(&mut self, budget: &Arc<MemoryBudget>) -> bool {
        // The chunk is not committed, so the blocks stay in the queue.
        let chunk = self.filled.read_chunk(self.filled.slots()).expect("`slots()` elements must be readable");
        let (older_blocks, newer_blocks) = chunk.as_slices();
        older_blocks.iter().chain(newer_blocks).any(|block| block.has_memory_from(budget))
            || self.sets.iter().any(|memory| memory.is_reserved_from(budget))
    }

    /// Removes the sets and up to `max_block_count` of the oldest blocks, and returns their allocations.
    pub fn take_memory(&mut self, max_block_count: usize) -> Vec<BudgetedMemory> {
        let mut allocations = Vec::new();
        allocations.append(&mut self.sets);
        for _ in 0..max_block_count {
            let Ok(block) = self.filled.pop() else { break };
            if let Some(memory) = block.memory {
                allocations.push(*memory);
            }
        }
        allocations
    }
}
