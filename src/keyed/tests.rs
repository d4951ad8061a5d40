//! Compares the map with `HashMap` under seeded random operations, and checks the table sizes that bound an insert's
//! latency.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::{Entry, Keyed, Snapshot};

/// Large enough that a table has few keys, and is split often.
type Value = [u64; 200];

fn assert_matches_hash_map<K: Hash + Eq + Clone + Debug + Send + Sync + 'static>(
    seed: u64,
    key_count: u64,
    make_key: fn(u64) -> K,
) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut map = Keyed::<K, Value>::new();
    let mut model = HashMap::<K, Value>::new();
    let mut snapshots = Vec::new();
    for step in 0..4000 {
        let key = make_key(random.u64(..key_count));
        let value = [step; 200];
        match random.u32(..1000) {
            0 => {
                map.retain(|_, value| value[0] % 3 != 0);
                model.retain(|_, value| value[0] % 3 != 0);
            }
            1 => map.reserve(random.usize(..300)),
            2 => map.shrink_to_fit(),
            3 => {
                for value in map.values_mut().chain(model.values_mut()) {
                    value[1] += 1;
                }
            }
            4..10 => snapshots.push((map.take_snapshot(), model.clone())),
            10..16 => {
                if let Some((snapshot, expected)) = snapshots.pop() {
                    assert_snapshot_has_entries(&snapshot, &expected);
                }
            }
            16..400 => assert_eq!(map.insert(key.clone(), value), model.insert(key, value)),
            400..450 => assert_eq!(map.remove(&key), model.remove(&key)),
            450..500 => assert_eq!(map.remove_entry(&key), model.remove_entry(&key)),
            500..600 => match map.entry(key.clone()) {
                Entry::Occupied(entry) => assert_eq!(Some(entry.remove()), model.remove(&key)),
                Entry::Vacant(entry) => assert!(!model.contains_key(entry.key())),
            },
            600..800 => assert_eq!(
                map.entry(key.clone()).and_modify(|value| value[2] += 1).or_insert(value),
                model.entry(key).and_modify(|value| value[2] += 1).or_insert(value)
            ),
            800..900 => assert_eq!(map.get_mut(&key), model.get_mut(&key)),
            _ => assert_eq!(map.get_key_value(&key), model.get_key_value(&key)),
        }
        assert_eq!((map.len(), map.iter().len()), (model.len(), model.len()), "seed {seed}, step {step}");
    }
    snapshots.push((map.take_snapshot(), model.clone()));
    assert!(map.0.tables.len() > 2 && map == Keyed::from_iter(model.clone()), "seed {seed}");
    assert_eq!(HashMap::from_iter(map.clone().drain()), model);
    assert!(map.clone().into_keys().zip(map.clone().into_values()).all(|(key, value)| model[&key] == value));
    map.clear();
    assert_eq!((map.len(), map.keys().count()), (0, 0));
    for (snapshot, expected) in &snapshots {
        assert_snapshot_has_entries(snapshot, expected);
    }
}

fn assert_snapshot_has_entries<K: Hash + Eq>(snapshot: &Snapshot<K, Value>, expected: &HashMap<K, Value>) {
    assert_eq!((snapshot.len(), snapshot.iter().count()), (expected.len(), expected.len()));
    assert!(snapshot.iter().all(|(key, value)| expected[key] == *value));
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct CollidingKey(u64);

impl Hash for CollidingKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.0 % 3);
    }
}

#[test]
fn operations_match_hash_map_for_integer_string_tuple_and_colliding_keys() {
    for seed in 0..2 {
        assert_matches_hash_map(seed, 2000, |number| number << 40);
        assert_matches_hash_map(seed, 2000, |number| format!("account {number}"));
        assert_matches_hash_map(seed, 2000, |number| (number as u8, number / 256));
        assert_matches_hash_map(seed, 300, CollidingKey);
    }
}

fn get_max_table_len(map: &Keyed<u64, ()>) -> usize {
    map.0.tables.iter().map(|table| table.len()).max().unwrap()
}

#[test]
fn table_sizes_are_bounded_for_any_keys_and_insertion_order() {
    let first = Keyed::from_iter((0..60_000_u64).map(|key| (key << 32, ())));
    let mut second = Keyed::new();
    for &key in first.keys() {
        second.insert(key, ());
        if second.len() % 500 == 0 {
            let max_table_len = get_max_table_len(&second);
            assert!(max_table_len < 2000, "one table has {max_table_len} of {} keys", second.len());
        }
    }
    assert!(get_max_table_len(&first) < 2000);
    assert!(first.keys().ne(second.keys()), "each map must have a different seed");
}

#[test]
fn inserts_within_the_reserved_capacity_do_not_reallocate() {
    for (initial_len, additional) in [(0, 1), (0, 768), (0, 769), (700, 2000), (5000, 3), (3000, 40_000)] {
        let mut map = Keyed::from_iter((0..initial_len).map(|key| (key, ())));
        map.reserve(additional);
        let expected_sizes = list_allocation_sizes(&map);
        map.extend((initial_len..initial_len + additional).map(|key| (key, ())));
        assert_eq!(list_allocation_sizes(&map), expected_sizes, "initial_len {initial_len}, additional {additional}");
    }
}

thread_local! {
    /// How many more calls of `PanickingKey::hash` succeed before one panics.
    static HASHES_BEFORE_PANIC: Cell<Option<usize>> = const { Cell::new(None) };
}

#[derive(PartialEq, Eq)]
struct PanickingKey(u64);

impl Hash for PanickingKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let remaining = HASHES_BEFORE_PANIC.get();
        HASHES_BEFORE_PANIC.set(remaining.and_then(|count| count.checked_sub(1)));
        if remaining == Some(0) {
            // Unlike `panic!`, this doesn't run the panic hook.
            resume_unwind(Box::new("`Hash` panicked"));
        }
        hasher.write_u64(self.0);
    }
}

/// Returns whether `operation` panicked, which it does if it hashes more than `hash_count` keys.
fn run_with_hash_limit(hash_count: usize, operation: impl FnOnce()) -> bool {
    HASHES_BEFORE_PANIC.set(Some(hash_count));
    let outcome = catch_unwind(AssertUnwindSafe(operation));
    HASHES_BEFORE_PANIC.set(None);
    outcome.is_err()
}

#[track_caller]
fn assert_contains_exactly(map: &Keyed<PanickingKey, u64>, keys: Range<u64>) {
    let expected_len = keys.clone().count();
    assert_eq!((map.len(), map.iter().count()), (expected_len, expected_len));
    for key in keys {
        assert_eq!(map.get(&PanickingKey(key)), Some(&key));
    }
}

#[test]
fn a_hash_that_panics_while_a_table_grows_or_splits_loses_nothing() {
    let mut map = Keyed::new();
    let mut panic_count = 0;
    for key in 0..4000 {
        if run_with_hash_limit(3, || _ = map.insert(PanickingKey(key), key)) {
            panic_count += 1;
            assert_contains_exactly(&map, 0..key);
            map.insert(PanickingKey(key), key);
        }
    }
    assert!(map.0.tables.len() > 4 && panic_count > 10, "{panic_count} panics");
    assert_contains_exactly(&map, 0..4000);
}

#[test]
fn a_hash_that_panics_while_tombstones_are_removed_loses_nothing() {
    // A full table, so that removing most of its keys leaves tombstones.
    let mut map = Keyed::from_iter((0..896).map(|key| (PanickingKey(key), key)));
    map.retain(|key, _| key.0 >= 456);
    let mut panic_count = 0;
    for key in 896..60_000 {
        if run_with_hash_limit(100, || _ = map.insert(PanickingKey(key), key)) {
            panic_count += 1;
            assert_contains_exactly(&map, key - 440..key);
            map.insert(PanickingKey(key), key);
        }
        map.remove(&PanickingKey(key - 440));
    }
    assert!(panic_count > 0 && map.0.tables[0].num_buckets() == 1024, "{panic_count} panics");
}

#[test]
fn a_hash_that_panics_in_reserve_or_shrink_to_fit_loses_nothing() {
    let operations: [fn(&mut Keyed<PanickingKey, u64>); 2] = [|map| map.reserve(40_000), Keyed::shrink_to_fit];
    for operation in operations {
        for hash_count in [0, 1, 400, 1200, 1999] {
            let mut map = Keyed::from_iter((0..8000).map(|key| (PanickingKey(key), key)));
            map.retain(|key, _| key.0 < 2000);
            assert!(run_with_hash_limit(hash_count, || operation(&mut map)));
            assert_contains_exactly(&map, 0..2000);
            operation(&mut map);
            assert_contains_exactly(&map, 0..2000);
        }
    }
}

fn list_allocation_sizes<K, V>(map: &Keyed<K, V>) -> Vec<usize> {
    map.0.tables.iter().map(|table| table.allocation_size()).collect()
}

#[test]
fn shrink_to_fit_releases_the_tables_that_removed_keys_needed() {
    let mut map = Keyed::from_iter((0..20_000_u64).map(|key| (key, key)));
    map.retain(|&key, _| key < 100);
    map.shrink_to_fit();
    assert_eq!(list_allocation_sizes(&map), list_allocation_sizes(&Keyed::from_iter(map.clone())));
}

#[test]
fn clear_keeps_the_whole_capacity_of_a_map_that_reserved_none() {
    let mut map = Keyed::from_iter((0..896_u64).map(|key| (key, key)));
    let expected_sizes = list_allocation_sizes(&map);
    map.clear();
    map.extend((1000..1896).map(|key| (key, key)));
    assert_eq!(list_allocation_sizes(&map), expected_sizes);
}

#[test]
fn replacing_keys_at_the_reserved_capacity_rehashes_few_others() {
    // 896 is the capacity of a table of 1,024 buckets.
    for capacity in [780, 896, 10_000] {
        let mut map = Keyed::with_capacity(capacity as usize);
        map.extend((0..capacity).map(|key| (PanickingKey(key), key)));
        let replace_keys = || {
            for key in 0..20_000 {
                map.remove(&PanickingKey(key));
                map.insert(PanickingKey(key + capacity), key + capacity);
            }
        };
        assert!(!run_with_hash_limit(20_000 * 12, replace_keys), "capacity {capacity}");
    }
}

thread_local!(static REMAINING_CLONES: Cell<usize> = const { Cell::new(0) });

/// Its `Clone` panics when `REMAINING_CLONES` is zero.
struct LimitedClone(u64);

impl Clone for LimitedClone {
    fn clone(&self) -> Self {
        let Some(remaining_count) = REMAINING_CLONES.get().checked_sub(1) else { resume_unwind(Box::new(())) };
        REMAINING_CLONES.set(remaining_count);
        Self(self.0)
    }
}

#[test]
fn a_write_clones_one_table_and_only_while_a_snapshot_exists() {
    let mut map = Keyed::from_iter((0..50_000).map(|key| (key, LimitedClone(key))));
    let snapshot = map.take_snapshot();
    assert!((0..50_000).all(|key| map[&key].0 == key));

    REMAINING_CLONES.set(10);
    assert!(catch_unwind(AssertUnwindSafe(|| map.get_mut(&7).is_some())).is_err());
    assert_eq!(map.iter().count(), 50_000);

    REMAINING_CLONES.set(2000);
    map.get_mut(&7).unwrap().0 = 0;
    REMAINING_CLONES.set(0);
    map.get_mut(&7).unwrap().0 = 1;
    assert!(snapshot.iter().all(|(&key, value)| key == value.0));

    drop(snapshot);
    assert_eq!(map.values_mut().count(), 50_000);
}

#[test]
fn a_map_of_values_that_are_not_sync_is_send_and_unwind_safe() {
    let map = Keyed::from([(1, Cell::new(2))]);
    let thread = std::thread::spawn(move || catch_unwind(move || map[&1].get()));
    assert_eq!(thread.join().unwrap().unwrap(), 2);
}

#[cfg(feature = "serde")]
#[test]
fn a_serialized_snapshot_deserializes_as_an_equal_map() {
    let mut map = Keyed::from_iter((0..5000_u64).map(|key| (key, key.to_string())));
    let json = serde_json::to_string(&map.take_snapshot()).unwrap();
    assert_eq!(serde_json::from_str::<Keyed<u64, String>>(&json).unwrap(), map);
    let error = serde_json::from_str::<Keyed<u64, String>>("[1]").unwrap_err();
    assert!(error.to_string().contains("expected a map"), "{error}");
}
