//! The unit of the [`Clock`](super::clock::Clock), as a type of its own so that it cannot be mixed with nanoseconds or
//! counts.

use std::ops::{Add, Div, Mul, Sub};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A reading of the clock, or the difference between two readings. No clock ever reads zero, so that can mean "no
/// time".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Ticks(pub u64);

impl Ticks {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    #[inline(always)]
    pub fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    #[inline(always)]
    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    pub fn midpoint(self, other: Self) -> Self {
        Self(self.0.midpoint(other.0))
    }
}

impl Add for Ticks {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Ticks {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl Mul<u64> for Ticks {
    type Output = Self;

    #[inline(always)]
    fn mul(self, factor: u64) -> Self {
        Self(self.0 * factor)
    }
}

impl Div<u64> for Ticks {
    type Output = Self;

    #[inline(always)]
    fn div(self, divisor: u64) -> Self {
        Self(self.0 / divisor)
    }
}

/// A [`Ticks`] value that any thread can read. Relaxed throughout: it publishes no other data.
#[derive(Default)]
pub(crate) struct TicksCell(AtomicU64);

impl TicksCell {
    #[inline(always)]
    pub fn get(&self) -> Ticks {
        Ticks(self.0.load(Relaxed))
    }

    #[inline(always)]
    pub fn set(&self, ticks: Ticks) {
        self.0.store(ticks.0, Relaxed);
    }
}
