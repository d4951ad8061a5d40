//! The producer's end of a ring, which chooses and allocates blocks.

use std::ptr;
use std::sync::Arc;

use super::{Block, BlockAddress, Budgets, CACHE_LINE_BYTES, MAX_LANE_BYTES, RingSpec, SetLayout, SpareBlock};
use crate::admission::{AllocError, BudgetShare, MemoryBudget};

/// The parameters of a writer's request for its next block.
#[derive(Clone, Copy)]
pub(in crate::lane) struct BlockRequest {
    /// The minimum size of the block. It never exceeds the size of a block of the full-size set.
    pub min_bytes: usize,
    /// The number of bytes that the reader has not read yet.
    pub backlog_bytes: u64,
    /// Whether blocks are being filled at a rate that justifies a larger set.
    pub is_busy: bool,
    pub may_overflow: bool,
}

/// It only computes the addresses of blocks, and never accesses a block that the reader could free.
pub(in crate::lane) struct RingWriter {
    filled: rtrb::Producer<Block>,
    spare: rtrb::Consumer<SpareBlock>,
    /// The size of the current set, or zero if there is none.
    set_bytes: usize,
    /// The first of the `unused_block_count` consecutive blocks of the current set that have never been used.
    first_unused_block: BlockAddress,
    unused_block_count: usize,
    /// The block that `prepare_block` has chosen, until it is sent.
    prepared_block: Option<Block>,
    /// The size of the set that the latest `prepare_block` failed to allocate for a long record, or zero.
    pub required_set_bytes: usize,
    spec: RingSpec,
}

impl RingWriter {
    pub(super) fn new(filled: rtrb::Producer<Block>, spare: rtrb::Consumer<SpareBlock>, spec: RingSpec) -> Self {
        Self {
            filled,
            spare,
            set_bytes: 0,
            first_unused_block: BlockAddress(ptr::null_mut()),
            unused_block_count: 0,
            prepared_block: None,
            required_set_bytes: 0,
            spec,
        }
    }

    pub fn has_memory(&self) -> bool {
        self.set_bytes > 0
    }

    pub fn is_full_size(&self) -> bool {
        self.set_bytes == self.spec.lane_bytes
    }

    /// Chooses the block that [`Self::send_prepared_block`] will send, unless a large enough one is already prepared.
    pub fn prepare_block(&mut self, request: BlockRequest, budgets: &Budgets) -> Result<(), AllocError> {
        self.required_set_bytes = 0;
        if self.prepared_block.is_none() {
            self.prepared_block = Some(self.choose_block(request, budgets)?);
        }
        if self.prepared_block.as_ref().is_some_and(|block| (block.block_bytes as usize) < request.min_bytes) {
            self.prepare_set_for_long_record(request, budgets)?;
        }
        Ok(())
    }

    /// Replaces the prepared block with the first block of the smallest set whose blocks have `request.min_bytes`.
    ///
    /// Only a record with a slice can be too long for the blocks of a small set. The replaced block is not reused,
    /// because the writer leaves its set.
    fn prepare_set_for_long_record(&mut self, request: BlockRequest, budgets: &Budgets) -> Result<(), AllocError> {
        let is_large_enough = |&set_bytes: &usize| SetLayout::new(set_bytes).block_bytes >= request.min_bytes;
        let set_bytes =
            self.spec.iter_set_sizes().find(is_large_enough).expect("`min_bytes` must fit in a full-size block");
        self.free_prepared_memory();
        let mut result = self.allocate_set(set_bytes, BudgetShare::All, &budgets.lanes);
        if matches!(result, Err(AllocError::AtLimit)) && request.may_overflow {
            result = self.allocate_set(set_bytes, BudgetShare::All, &budgets.overflow);
        }
        if result.is_err() {
            self.required_set_bytes = set_bytes;
        }
        self.prepared_block = Some(result?);
        Ok(())
    }

    /// Like [`Self::prepare_block`], but allocates the full-size set. The lane must not have a set yet.
    pub fn prepare_full_size_set(&mut self, budgets: &Budgets) -> Result<(), AllocError> {
        let block = self.allocate_set(self.spec.lane_bytes, BudgetShare::ThreeQuarters, &budgets.lanes)?;
        self.prepared_block = Some(block);
        Ok(())
    }

    /// Frees the prepared block if it owns an allocation. The stripe cannot reclaim memory that has not been sent, so a
    /// writer that is about to wait or fail must call this to return the memory to the budget.
    pub fn free_prepared_memory(&mut self) {
        if self.prepared_block.as_ref().is_some_and(|block| block.memory.is_some()) {
            self.prepared_block = None;
        }
    }

    /// Tries, in order: a free block of the current set, a larger set, an extra block within `max_bytes`, and an extra
    /// block from the overflow budget. A busy lane tries a larger set first.
    fn choose_block(&mut self, request: BlockRequest, budgets: &Budgets) -> Result<Block, AllocError> {
        if request.is_busy
            && let Ok(block) = self.allocate_larger_set(&budgets.lanes)
        {
            return Ok(block);
        }
        if let Some(block) = self.take_free_block() {
            return Ok(block);
        }
        let backlog_bytes = request.backlog_bytes;
        let mut result = self.allocate_larger_set(&budgets.lanes);
        if matches!(result, Err(AllocError::AtLimit)) && self.is_full_size() && self.spec.can_grow() {
            let free_bytes = self.spec.compute_capacity().saturating_sub(backlog_bytes);
            result = self.allocate_extra_block(backlog_bytes, free_bytes, BudgetShare::ThreeQuarters, &budgets.lanes);
        }
        if matches!(result, Err(AllocError::AtLimit)) && request.may_overflow {
            result = self.allocate_extra_block(backlog_bytes, u64::MAX, BudgetShare::All, &budgets.overflow);
        }
        result
    }

    /// Returns a block of the current set that is unused, or that the reader has returned.
    fn take_free_block(&mut self) -> Option<Block> {
        if !self.has_memory() {
            return None;
        }
        let block_bytes = SetLayout::new(self.set_bytes).block_bytes;
        let BlockAddress(start) = if self.unused_block_count > 0 {
            let start = self.first_unused_block;
            self.first_unused_block = BlockAddress(start.0.wrapping_byte_add(block_bytes));
            self.unused_block_count -= 1;
            start
        } else {
            self.pop_spare_block()?
        };
        Some(Block::new(start.cast(), block_bytes, self.set_bytes, None))
    }

    /// The reader also returns the blocks of earlier, smaller sets. This discards them.
    fn pop_spare_block(&mut self) -> Option<BlockAddress> {
        while let Ok(block) = self.spare.pop() {
            if block.set_bytes as usize == self.set_bytes {
                return Some(block.start);
            }
        }
        None
    }

    fn allocate_larger_set(&self, budget: &Arc<MemoryBudget>) -> Result<Block, AllocError> {
        if self.is_full_size() {
            return Err(AllocError::AtLimit);
        }
        let share = if self.has_memory() { BudgetShare::ThreeQuarters } else { BudgetShare::All };
        self.allocate_set(self.spec.compute_next_set_bytes(self.set_bytes), share, budget)
    }

    /// Returns the first block of the new set, which owns the allocation.
    fn allocate_set(
        &self,
        set_bytes: usize,
        share: BudgetShare,
        budget: &Arc<MemoryBudget>,
    ) -> Result<Block, AllocError> {
        let SetLayout { block_count, block_bytes } = SetLayout::new(set_bytes);
        let mut memory = budget.allocate(block_count * block_bytes, share, self.spec.get_set_backing(set_bytes))?;
        memory.region.prefault_pages();
        #[cfg(striped_loom)]
        crate::models::shims::make_word_cells(
            memory.region.as_mut_ptr().addr(),
            block_count * block_bytes / size_of::<crate::task::Word>(),
        );
        Ok(Block::new(memory.region.as_mut_ptr(), block_bytes, set_bytes, Some(memory)))
    }

    /// The block's size is a fraction of `backlog_bytes`, limited by `max_bytes` and by `budget`. It is never smaller
    /// than a block of the full-size set.
    fn allocate_extra_block(
        &self,
        backlog_bytes: u64,
        max_bytes: u64,
        share: BudgetShare,
        budget: &Arc<MemoryBudget>,
    ) -> Result<Block, AllocError> {
        let growth_bytes = backlog_bytes / self.spec.get_growth_policy().backlog_divisor;
        let requested_bytes = growth_bytes.min(max_bytes).min(MAX_LANE_BYTES as u64) as usize;
        let unaligned_bytes = requested_bytes.min(budget.get_available_bytes(share)).max(self.spec.get_block_bytes());
        let block_bytes = unaligned_bytes / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
        // `filled` must keep a free slot for every block of every set, which is the capacity of `spare`.
        if self.filled.slots() <= self.spare.buffer().capacity() {
            return Err(AllocError::AtLimit);
        }
        let memory = budget.allocate(block_bytes, share, self.spec.backing.to_short_lived(block_bytes))?;
        Ok(Block::new(memory.region.as_mut_ptr(), block_bytes, 0, Some(memory)))
    }

    /// # Panics
    /// If no block is prepared.
    pub fn get_prepared_block(&self) -> &Block {
        self.prepared_block.as_ref().expect("a block must be prepared")
    }

    /// Sends the prepared block to the reader. If it is the first block of a set, that set becomes the current one.
    pub fn send_prepared_block(&mut self) {
        let block = self.prepared_block.take().expect("a block must be prepared");
        if block.memory.is_some() && !block.is_extra() {
            self.set_bytes = block.set_bytes as usize;
            self.first_unused_block = BlockAddress(block.as_ptr_range().end);
            self.unused_block_count = SetLayout::new(self.set_bytes).block_count - 1;
        }
        let result = self.filled.push(block);
        assert!(result.is_ok(), "`filled` must have a slot for every block of every set");
    }

    /// Discards all block addresses. Must be called after the reader has freed the lane's memory.
    pub fn reset_after_reclaim(&mut self) {
        while self.spare.pop().is_ok() {}
        self.set_bytes = 0;
        self.prepared_block = None;
    }
}
