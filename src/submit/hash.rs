//! The hash function for keys. It is stable: a key maps to the same stripe in every run and every release.

use std::hash::{Hash, Hasher};

/// The fractional bits of π and of the golden ratio.
const SEED: u64 = 0x243f_6a88_85a3_08d3;
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline(always)]
pub(crate) fn hash_key(key: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = KeyHasher(SEED);
    key.hash(&mut hasher);
    hasher.finish()
}

/// Maps `hash` uniformly onto `0..count`, using its high bits and no division.
#[inline(always)]
pub(super) fn map_hash_to_index(hash: u64, count: usize) -> usize {
    ((u128::from(hash) * count as u128) >> 64) as usize
}

struct KeyHasher(u64);

/// Defines `Hasher` methods that extend an integer to 64 bits, so that its hash does not depend on its type.
macro_rules! define_widening_writes {
    ($wide:ty: $($method:ident($integer:ty)),*) => {$(
        #[inline(always)]
        fn $method(&mut self, value: $integer) {
            self.write_u64(value as $wide as u64);
        }
    )*};
}

impl Hasher for KeyHasher {
    #[inline(always)]
    fn write_u64(&mut self, value: u64) {
        let product = u128::from(self.0 ^ value) * u128::from(MULTIPLIER);
        self.0 = product as u64 ^ (product >> 64) as u64;
    }

    define_widening_writes!(u64: write_u8(u8), write_u16(u16), write_u32(u32), write_usize(usize));
    define_widening_writes!(i64: write_i8(i8), write_i16(i16), write_i32(i32), write_isize(isize));

    #[inline(always)]
    fn write_u128(&mut self, value: u128) {
        self.write_u64(value as u64);
        if u64::try_from(value).is_err() {
            self.write_u64((value >> 64) as u64);
        }
    }

    #[inline(always)]
    fn write_i128(&mut self, value: i128) {
        match i64::try_from(value) {
            Ok(narrow_value) => self.write_i64(narrow_value),
            Err(_) => self.write_u128(value as u128),
        }
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        let (words, remainder) = bytes.as_chunks();
        for word in words {
            self.write_u64(u64::from_le_bytes(*word));
        }
        // Reads `remainder` as a little-endian integer, with overlapping loads. Its length is stored in the top byte.
        let length = remainder.len();
        let tail = match (remainder.first_chunk(), remainder.last_chunk()) {
            (Some(low), Some(high)) => {
                u64::from(u32::from_le_bytes(*low)) | u64::from(u32::from_le_bytes(*high)) << (8 * (length - 4))
            }
            _ => remainder.iter().rev().fold(0, |tail, &byte| tail << 8 | u64::from(byte)),
        };
        self.write_u64(tail | (length as u64) << 56);
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0.wrapping_mul(MULTIPLIER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hash_of_an_integer_is_independent_of_its_type() {
        let hashes = [
            hash_key(&42_u8),
            hash_key(&42_u16),
            hash_key(&42),
            hash_key(&42_usize),
            hash_key(&42_u128),
            hash_key(&42_i128),
        ];
        assert_eq!(hashes, [hash_key(&42_u64); 6]);
        assert_eq!([hash_key(&-7_i8), hash_key(&-7_i32), hash_key(&-7_i128)], [hash_key(&-7_i64); 3]);
        assert_eq!(hash_key(&u128::from(u64::MAX)), hash_key(&u64::MAX));
        assert_eq!(hash_key(&i128::from(u64::MAX)), hash_key(&u64::MAX));
        assert_eq!(hash_key("XBT/CHF"), hash_key(&String::from("XBT/CHF")));
    }

    /// The expected values were computed from the description in docs/routing.md, in another language.
    #[test]
    fn hash_matches_the_documented_algorithm() {
        assert_eq!(
            [hash_key(&42), hash_key("XBT/CHF"), hash_key("a longer key, of 26 bytes.")],
            [0xf643_4d13_b6b5_8d66, 0x9c10_34c9_ba5f_e3fe, 0xa344_677e_e86b_71ff]
        );
    }

    #[test]
    fn patterned_keys_load_each_stripe_within_a_tenth_of_the_mean() {
        let mut patterns: Vec<Box<dyn Fn(u64) -> u64>> = vec![
            Box::new(|index| hash_key(&format!("SYM{index:06}"))),
            Box::new(|index| hash_key(&format!("{index}/USD"))),
            Box::new(|index| hash_key(&(index / 256, index % 256))),
            Box::new(|index| hash_key(&index.reverse_bits())),
        ];
        for stride in [1, 2, 3, 7, 10, 64, 1000, 4096, 1_000_000, 1 << 20, 1 << 32, 1 << 44, 832_040, (1 << 32) + 1] {
            patterns.push(Box::new(move |index| hash_key(&(index * stride))));
        }
        for (pattern, hash_pattern) in patterns.iter().enumerate() {
            let hashes: Vec<u64> = (0..64 * 2500).map(hash_pattern).collect();
            for stripe_count in [2, 3, 4, 5, 7, 8, 12, 16, 31, 32, 48, 64] {
                let mut loads = vec![0_usize; stripe_count];
                for &hash in &hashes {
                    loads[map_hash_to_index(hash, stripe_count)] += 1;
                }
                let mean = hashes.len() / stripe_count;
                assert!(loads.iter().all(|load| load.abs_diff(mean) * 10 <= mean), "pattern {pattern}: {loads:?}");
            }
        }
    }
}
