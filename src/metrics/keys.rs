//! Estimates the most frequent keys from a sample of the submits.
//!
//! A lane does not store its tasks' keys, so the submitting threads sample them. Each thread samples at random
//! intervals, about every 20 µs while it is busy. A sample's weight is the mean of the interval that it was drawn with,
//! in submits.
//!
//! The counts are in a four-way set-associative table. If a key's set is full, its weight is subtracted from the
//! smallest count in that set, as in the Misra-Gries algorithm. So apart from sampling error, no count is too high.

use std::cell::Cell;
use std::hash::{BuildHasher, Hasher};
use std::sync::Mutex;
use std::time::Duration;

use crate::os::clock::Clock;
use crate::os::{HOT_LOCALS, Ticks};
use crate::warm_up::is_warming_up;

const TARGET_SAMPLE_PERIOD_NS: u64 = 20_000;
/// The lower bound of the mean number of submits between two samples.
const MIN_MEAN_INTERVAL: u64 = 16;
/// The upper bound of the mean number of submits between two samples.
const MAX_MEAN_INTERVAL: u64 = 2048;
const SET_COUNT: usize = 128;
const ENTRIES_PER_SET: usize = 4;
const MAX_ENCODED_BYTES: usize = 47;
const MAX_LOCK_ATTEMPTS: usize = 100;
const LOCK_RETRY_DELAY: Duration = Duration::from_micros(100);

#[derive(Clone, Copy)]
struct SamplingState {
    last_sampled_at: Ticks,
    /// The mean, in submits, that the current interval was drawn with.
    mean_interval: u64,
}

impl SamplingState {
    /// A thread's first submit is always sampled, with a weight of 1.
    const INITIAL: Self = Self { last_sampled_at: Ticks::ZERO, mean_interval: 1 };
}

thread_local! {
    static SAMPLING_STATE: Cell<SamplingState> = const { Cell::new(SamplingState::INITIAL) };
    static SAMPLE_COUNT: Cell<u64> = const { Cell::new(0) };
}

/// Counts a submit, and returns whether the caller must call [`begin_sample`].
#[inline(always)]
pub(crate) fn is_sample_due() -> bool {
    let remaining_count = HOT_LOCALS.with(|locals| locals.submits_until_sample.get()).wrapping_sub(1);
    set_submits_until_sample(remaining_count);
    remaining_count == 0
}

#[inline(always)]
fn set_submits_until_sample(submit_count: u32) {
    HOT_LOCALS.with(|locals| locals.submits_until_sample.set(submit_count));
}

/// Resets the calling thread's sampling state, so that a simulation's samples don't depend on what ran before it.
pub(crate) fn reset_sampling() {
    set_submits_until_sample(1);
    SAMPLING_STATE.set(SamplingState::INITIAL);
    SAMPLE_COUNT.set(0);
}

/// Returns an empty sample, for the caller to fill and pass to `HotKeys::add_sample`, which draws the next interval.
///
/// The minimum interval applies until then. It remains in effect if the key's `Hash` implementation panics.
pub(crate) fn begin_sample() -> KeySample {
    set_submits_until_sample(MIN_MEAN_INTERVAL as u32);
    KeySample::EMPTY
}

/// A prefix of the data that a key writes to a hasher. Each write is encoded as a field: a tag, a length and the bytes.
#[derive(Clone, Copy)]
pub struct KeySample {
    bytes: [u8; MAX_ENCODED_BYTES],
    /// The encoded length. It exceeds `MAX_ENCODED_BYTES` if the key was truncated.
    length: u8,
    is_last_field_text: bool,
    /// The hash that routes the key.
    pub(crate) hash: u64,
}

const TEXT_TAG: u8 = 0;
const NON_NEGATIVE_TAG: u8 = 1;
const NEGATIVE_TAG: u8 = 2;
/// The byte that `str::hash` writes after a string's contents.
const STRING_TERMINATOR: u128 = 0xff;

impl KeySample {
    const EMPTY: Self = Self { bytes: [0; _], length: 0, is_last_field_text: false, hash: 0 };

    fn push_field(&mut self, tag: u8, field: &[u8]) {
        let offset = usize::from(self.length);
        if let Some([tag_byte, length_byte, free_space @ ..]) = self.bytes.get_mut(offset..) {
            let copied_length = field.len().min(free_space.len());
            *tag_byte = tag;
            *length_byte = field.len().min(255) as u8;
            free_space[..copied_length].copy_from_slice(&field[..copied_length]);
        }
        self.length = (offset + 2 + field.len()).min(MAX_ENCODED_BYTES + 1) as u8;
    }

    fn push_number(&mut self, tag: u8, magnitude: u128) {
        let follows_text = std::mem::take(&mut self.is_last_field_text);
        if follows_text && tag == NON_NEGATIVE_TAG && magnitude == STRING_TERMINATOR {
            return;
        }
        let significant_bytes = 16 - magnitude.leading_zeros() as usize / 8;
        self.push_field(tag, &magnitude.to_le_bytes()[..significant_bytes]);
    }

    /// Formats a single field as its value, and several fields as a tuple.
    pub(crate) fn to_text(self) -> String {
        let mut remaining_bytes = &self.bytes[..MAX_ENCODED_BYTES.min(self.length.into())];
        let mut fields = Vec::new();
        while let [tag, length, tail @ ..] = remaining_bytes {
            let length = usize::from(*length);
            let (field, following_bytes) = tail.split_at(tail.len().min(length));
            let magnitude = field.iter().rev().fold(0_u128, |value, &byte| value << 8 | u128::from(byte));
            match *tag {
                TEXT_TAG => fields.push(String::from_utf8_lossy(field).into_owned()),
                // A truncated number is omitted.
                _ if field.len() < length => {}
                NON_NEGATIVE_TAG => fields.push(magnitude.to_string()),
                _ => fields.push(format!("-{magnitude}")),
            }
            remaining_bytes = following_bytes;
        }
        let ellipsis = if usize::from(self.length) > MAX_ENCODED_BYTES { "…" } else { "" };
        if fields.len() == 1 { fields.remove(0) + ellipsis } else { format!("({}{ellipsis})", fields.join(", ")) }
    }
}

macro_rules! define_integer_writes {
    ($($write_unsigned:ident($unsigned_type:ty) $write_signed:ident($signed_type:ty)),*) => {$(
        fn $write_unsigned(&mut self, value: $unsigned_type) {
            self.push_number(NON_NEGATIVE_TAG, value as u128);
        }

        fn $write_signed(&mut self, value: $signed_type) {
            self.push_number(if value < 0 { NEGATIVE_TAG } else { NON_NEGATIVE_TAG }, value.unsigned_abs() as u128);
        }
    )*};
}

impl Hasher for KeySample {
    define_integer_writes!(write_u8(u8) write_i8(i8), write_u16(u16) write_i16(i16), write_u32(u32) write_i32(i32));
    define_integer_writes!(write_u64(u64) write_i64(i64), write_u128(u128) write_i128(i128));
    define_integer_writes!(write_usize(usize) write_isize(isize));

    fn write(&mut self, bytes: &[u8]) {
        self.push_field(TEXT_TAG, bytes);
        self.is_last_field_text = true;
    }

    fn finish(&self) -> u64 {
        self.hash
    }
}

/// A key and the estimated number of its submits.
#[derive(Clone, Copy)]
pub(crate) struct KeyCount {
    pub key: KeySample,
    pub stripe: usize,
    pub count: u64,
    /// Whether the key was sampled more than once. A single sample has a large weight, but is not significant.
    is_repeated: bool,
}

impl KeyCount {
    const EMPTY: Self = Self { key: KeySample::EMPTY, stripe: 0, count: 0, is_repeated: false };
}

type KeyTable = Box<[[KeyCount; ENTRIES_PER_SET]]>;

/// The table of key counts, or `None` if timing is off.
///
/// No thread blocks on the mutex: a sample is dropped if the mutex is already locked.
pub(crate) struct HotKeys(Option<Mutex<KeyTable>>);

impl HotKeys {
    pub fn new(is_timed: bool) -> Self {
        Self(is_timed.then(|| Mutex::new(vec![[KeyCount::EMPTY; ENTRIES_PER_SET]; SET_COUNT].into())))
    }

    /// Counts `key`, and schedules the calling thread's next sample. `stripe` is `None` if the task was rejected.
    #[cold]
    #[inline(never)]
    pub fn add_sample(&self, key: &KeySample, stripe: Option<usize>, clock: &Clock) {
        let weight = schedule_next_sample(clock);
        let Some(stripe) = stripe else { return };
        let Some(table) = &self.0 else { return };
        // Every submit is equally likely to be sampled, so ignoring some samples does not bias the others.
        if key.length == 0 || is_warming_up() {
            return;
        }
        let Ok(mut table) = table.try_lock() else { return };
        let entries = &mut table[(key.hash >> 24) as usize % SET_COUNT];
        if let Some(entry) = entries.iter_mut().find(|entry| entry.key.hash == key.hash && entry.count > 0) {
            entry.count += weight;
            entry.is_repeated = true;
        } else if let Some(min_entry) = entries.iter_mut().min_by_key(|entry| entry.count) {
            match weight.checked_sub(min_entry.count) {
                Some(count) => *min_entry = KeyCount { key: *key, stripe, count, is_repeated: false },
                None => min_entry.count -= weight,
            }
        }
    }

    /// Returns the keys by descending count. The result is empty if a suspended thread holds the mutex.
    pub fn collect_counts(&self) -> Vec<KeyCount> {
        let mut entries = self.0.as_ref().map_or(Vec::new(), copy_entries);
        entries.retain(|entry| entry.count > 0 && entry.is_repeated);
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.count));
        entries
    }
}

/// Returns an empty vector if `table` is still locked after `MAX_LOCK_ATTEMPTS`.
fn copy_entries(table: &Mutex<KeyTable>) -> Vec<KeyCount> {
    let mut entries = Vec::with_capacity(ENTRIES_PER_SET * SET_COUNT);
    for _ in 0..MAX_LOCK_ATTEMPTS {
        if let Ok(table) = table.try_lock() {
            entries.extend_from_slice(table.as_flattened());
            break;
        }
        std::thread::sleep(LOCK_RETRY_DELAY);
    }
    entries
}

/// Draws the number of submits until the next sample. Returns the weight of the current sample.
fn schedule_next_sample(clock: &Clock) -> u64 {
    let now = clock.now();
    let SamplingState { last_sampled_at, mean_interval: previous_mean } = SAMPLING_STATE.get();
    let is_too_frequent = clock.ns_between(last_sampled_at, now) < TARGET_SAMPLE_PERIOD_NS && !clock.is_virtual();
    let adjustment = previous_mean / 4;
    let adjusted_mean = if is_too_frequent { previous_mean + adjustment } else { previous_mean - adjustment };
    let mean_interval = adjusted_mean.clamp(MIN_MEAN_INTERVAL, MAX_MEAN_INTERVAL);

    // With a fixed interval, a producer that cycles through its keys could have the same key sampled every time.
    let sample_index = SAMPLE_COUNT.get();
    SAMPLE_COUNT.set(sample_index + 1);
    let random_bits = foldhash::quality::FixedState::default().hash_one(sample_index);
    set_submits_until_sample(1 + (((random_bits >> 32) * (2 * mean_interval - 1)) >> 32) as u32);
    SAMPLING_STATE.set(SamplingState { last_sampled_at: now, mean_interval });
    previous_mean
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_key(key: impl std::hash::Hash) -> String {
        let mut sample = KeySample::EMPTY;
        key.hash(&mut sample);
        sample.to_text()
    }

    #[test]
    fn sample_formats_integers_strings_and_tuples_and_truncates_long_keys() {
        assert_eq!(format_key(0_u8), "0");
        assert_eq!(format_key(-7), "-7");
        assert_eq!(format_key(u64::MAX), "18446744073709551615");
        assert_eq!(format_key("XBT/CHF"), "XBT/CHF");
        assert_eq!(format_key(""), "");
        assert_eq!(format_key(("venue", 255_u8, 3)), "(venue, 255, 3)");
        assert_eq!(format_key("x".repeat(45)), "x".repeat(45));
        assert_eq!(format_key("x".repeat(300)), "x".repeat(45) + "…");
    }
}
