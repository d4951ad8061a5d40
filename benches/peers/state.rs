//! Tasks that each update one of many accounts, and are therefore limited by memory latency.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, LazyLock, Mutex};

use disruptor::{BusySpin, Producer, build_single_producer};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use rand::{SeedableRng, rngs::SmallRng};
use rand_distr::{Distribution, Zipf};
use striped_executor::{Builder, Executor, Hop, Keyed, LookAhead, prefetch};
use striped_peers::{Job, QUEUE_CAPACITY, pin_current_thread};

use crate::account::Account;
use crate::rounds::Bound::{AtLeast, AtMost};
use crate::rounds::{Case, Metrics, Target};
use crate::senders::{configure_default, configure_lean};
use crate::workload::{LATENCY_SAMPLE_COUNT, SEND_INTERVAL_NS, SumJob, measure_counted_rate, measure_mid_latency_ns};

const KEY_PREFIX: &str = "account-";
const UPDATE_COUNT: u64 = 400_000;
/// The number of hash iterations in an update of about 25 ns.
const HEAVY_ITERATIONS: u32 = 30;
/// The number of hash iterations in an update of about 3 ns.
const LIGHT_ITERATIONS: u32 = 2;

trait AccountKey: Hash + Eq + Clone + Default + Send + Sync + 'static {
    fn from_number(number: u64) -> Self;
}

impl AccountKey for u64 {
    fn from_number(number: u64) -> Self {
        number
    }
}

impl AccountKey for String {
    fn from_number(number: u64) -> Self {
        [KEY_PREFIX, number.format_into(&mut std::fmt::NumBuffer::new())].concat()
    }
}

/// Caches a populated map between rounds. Each round's worker takes the map, and returns it when the worker stops.
struct MapCache<M> {
    slot: Arc<Mutex<Option<M>>>,
    create_map: Arc<dyn Fn() -> M + Send + Sync>,
}

impl<M: Default + Send + 'static> MapCache<M> {
    fn new(create_map: impl Fn() -> M + Send + Sync + 'static) -> Self {
        Self { slot: Arc::default(), create_map: Arc::new(create_map) }
    }

    /// Returns a closure that takes the cached map, or creates a map if the cache is empty.
    fn create_loader(&self) -> impl Fn() -> M + Send + Sync + use<M> {
        let slot = Arc::clone(&self.slot);
        let create_map = Arc::clone(&self.create_map);
        move || slot.lock().unwrap().take().unwrap_or_else(|| create_map())
    }

    fn build_executor<S: 'static>(
        &self,
        builder: Builder<S>,
        create_state: fn(M) -> S,
        get_map: fn(&mut S) -> &mut M,
    ) -> Executor<S> {
        let load_map = self.create_loader();
        let slot = Arc::clone(&self.slot);
        let return_map = move |_, state: &mut S| *slot.lock().unwrap() = Some(std::mem::take(get_map(state)));
        builder
            .on_stripe_stop(return_map)
            .build_with(move |_| create_state(load_map()))
            .expect("cannot build the executor")
    }
}

/// Owns a map on a disruptor's consumer thread, and returns it to its `MapCache` when dropped.
struct MapGuard<M: Default> {
    map: M,
    cache_slot: Arc<Mutex<Option<M>>>,
}

impl<M: Default> Drop for MapGuard<M> {
    fn drop(&mut self) {
        *self.cache_slot.lock().unwrap() = Some(std::mem::take(&mut self.map));
    }
}

type AccountHashMap<K> = HashMap<K, Account, RandomState>;

/// A hash table that exposes the address of an entry, for manual prefetching.
#[derive(Default)]
struct PrefetchTable {
    table: HashTable<(u64, Account)>,
    hasher: RandomState,
    /// The hash, key and amount of each event whose account is being prefetched.
    pending_events: VecDeque<(u64, u64, u64)>,
}

#[derive(Clone, Copy)]
enum KeyDistribution {
    Uniform,
    Zipf,
}

/// A set of accounts in each kind of map, and the sequence in which they are updated.
struct Fixture<K> {
    account_numbers: LazyLock<Vec<u64>, Box<dyn FnOnce() -> Vec<u64>>>,
    keyed_cache: MapCache<Keyed<K, Account>>,
    hash_map_cache: MapCache<AccountHashMap<K>>,
    prefetch_table_cache: MapCache<PrefetchTable>,
}

/// A stripe state that has another field in addition to the map.
#[derive(Default)]
struct CompositeState {
    accounts: Keyed<u64, Account>,
    total_amount: u64,
}

impl LookAhead<u64> for CompositeState {
    #[inline]
    fn look_ahead(&self, key: &u64, hop: Hop) -> bool {
        self.accounts.look_ahead(key, hop)
    }
}

impl<K: AccountKey> Fixture<K> {
    fn new(account_count: u64, distribution: KeyDistribution) -> &'static Self {
        let generate_account_numbers = move || {
            let mut zipf_rng = SmallRng::seed_from_u64(account_count);
            let zipf = Zipf::new(account_count as f64, 1.0).unwrap();
            let mut uniform_rng = fastrand::Rng::with_seed(account_count);
            let sample_number = |_| match distribution {
                KeyDistribution::Uniform => uniform_rng.u64(..account_count),
                KeyDistribution::Zipf => zipf.sample(&mut zipf_rng) as u64 - 1,
            };
            (0..16 * UPDATE_COUNT).map(sample_number).collect()
        };
        let generate_entries = move || (0..account_count).map(|number| (K::from_number(number), Account::default()));
        let create_prefetch_table = move || {
            let PrefetchTable { mut table, hasher, pending_events } = PrefetchTable::default();
            let hash_entry = |entry: &(u64, Account)| hasher.hash_one(entry.0);
            for key in 0..account_count {
                let entry = (key, Account::default());
                table.insert_unique(hash_entry(&entry), entry, hash_entry);
            }
            PrefetchTable { table, hasher, pending_events }
        };
        Box::leak(Box::new(Self {
            account_numbers: LazyLock::new(Box::new(generate_account_numbers)),
            keyed_cache: MapCache::new(move || generate_entries().collect()),
            hash_map_cache: MapCache::new(move || generate_entries().collect()),
            prefetch_table_cache: MapCache::new(create_prefetch_table),
        }))
    }

    /// Measures the rate of `send_update`, which takes an account number and an amount. The measured pass and the
    /// warm-up pass use different ranges of `account_numbers`.
    #[inline(always)]
    fn measure_rate_by_account_number(&self, mut send_update: impl FnMut(u64, u64)) -> Metrics {
        let mut numbers = self.account_numbers[fastrand::usize(..14 * UPDATE_COUNT as usize)..].iter();
        vec![("M tasks/s", measure_counted_rate(UPDATE_COUNT, |amount| send_update(*numbers.next().unwrap(), amount)))]
    }

    #[inline(always)]
    fn measure_rate(&self, mut send_update: impl FnMut(K, u64)) -> Metrics {
        self.measure_rate_by_account_number(|number, amount| send_update(K::from_number(number), amount))
    }

    #[inline(always)]
    fn handle_event<const ITERATIONS: u32>(map: &mut AccountHashMap<K>, (key, amount): &(K, u64), _is_batch_end: bool) {
        match map.get_mut(key) {
            Some(account) => account.apply_update(*amount, ITERATIONS),
            None => map.entry(key.clone()).or_default().apply_update(*amount, ITERATIONS),
        }
    }

    fn measure_disruptor<const ITERATIONS: u32>(&self, cpu: usize) -> Metrics {
        let mut producer = start_stateful_disruptor(&self.hash_map_cache, cpu, Self::handle_event::<ITERATIONS>);
        self.measure_rate(|key, amount| producer.publish(|event| *event = (key, amount)))
    }

    fn build_keyed_executor(&self, builder: Builder<Keyed<K, Account>>) -> Executor<Keyed<K, Account>> {
        self.keyed_cache.build_executor(builder, |map| map, |map| map)
    }

    fn measure_update<const ITERATIONS: u32>(&self, builder: Builder<Keyed<K, Account>>) -> Metrics {
        let executor = self.build_keyed_executor(builder);
        let mut producer = executor.producer();
        self.measure_rate(|key, amount| {
            producer.update(key, move |account| account.apply_update(amount, ITERATIONS)).unwrap()
        })
    }
}

impl Fixture<u64> {
    /// Measures a disruptor whose consumer prefetches each account up to 16 events before it applies the update.
    fn measure_prefetching_disruptor(&self, cpu: usize) -> Metrics {
        let handle_event = |state: &mut PrefetchTable, &(key, amount): &(u64, u64), is_batch_end: bool| {
            let PrefetchTable { table, hasher, pending_events } = state;
            let hash = hasher.hash_one(key);
            if let Some(entry) = table.find(hash, |_| true) {
                prefetch(entry);
            }
            pending_events.push_back((hash, key, amount));
            let max_pending_count = if is_batch_end { 0 } else { 16 };
            while pending_events.len() > max_pending_count {
                let (hash, key, amount) = pending_events.pop_front().unwrap();
                let (_, account) = table.find_mut(hash, |entry| entry.0 == key).unwrap();
                account.apply_update(amount, HEAVY_ITERATIONS);
            }
        };
        let mut producer = start_stateful_disruptor(&self.prefetch_table_cache, cpu, handle_event);
        self.measure_rate(|key, amount| producer.publish(|event| *event = (key, amount)))
    }

    fn measure_execute_with_latency(&self, cpu: usize) -> Metrics {
        let executor = self.hash_map_cache.build_executor(configure_default(cpu), |map| map, |map| map);
        let mut producer = executor.producer();
        let mut metrics = self.measure_rate(|key, amount| {
            producer
                .execute(key, move |map| map.entry(key).or_default().apply_update(amount, HEAVY_ITERATIONS))
                .unwrap()
        });
        metrics.push(measure_unloaded_latency(|key, job| {
            producer.execute(key, move |map| update_and_run_job(map.entry(key).or_default(), job)).unwrap()
        }));
        metrics
    }

    fn measure_update_with_latency(&self, cpu: usize) -> Metrics {
        let mut metrics = self.measure_update::<HEAVY_ITERATIONS>(configure_default(cpu));
        let executor = self.build_keyed_executor(configure_default(cpu));
        let mut producer = executor.producer();
        metrics.push(measure_unloaded_latency(|key, job| {
            producer.update(key, move |account| update_and_run_job(account, job)).unwrap()
        }));
        metrics
    }

    fn measure_two_producers(&self, cpu: usize) -> Metrics {
        let executor = self.build_keyed_executor(configure_default(cpu));
        let mut producers = [executor.producer(), executor.producer()];
        self.measure_rate(|key, amount| {
            producers[amount as usize % 2]
                .update(key, move |account| account.apply_update(amount, HEAVY_ITERATIONS))
                .unwrap()
        })
    }

    /// Measures a random mix of two update closure types. A quarter of the updates are followed by a plain task.
    fn measure_mixed_tasks(&self, cpu: usize) -> Metrics {
        let executor = self.build_keyed_executor(configure_default(cpu));
        let mut producer = executor.producer();
        self.measure_rate(|key, amount| {
            match key % 2 {
                0 => producer.update(key, move |account| account.apply_update(amount, HEAVY_ITERATIONS)).unwrap(),
                _ => producer.update(key, move |account| account.apply_update(amount + key, HEAVY_ITERATIONS)).unwrap(),
            }
            if key % 8 < 2 {
                producer.execute(key, |accounts| _ = std::hint::black_box(accounts.len())).unwrap();
            }
        })
    }

    fn measure_handle_update(&self, cpu: usize) -> Metrics {
        let executor = self.build_keyed_executor(configure_default(cpu));
        self.measure_rate(|key, amount| {
            executor.update(key, move |account| account.apply_update(amount, HEAVY_ITERATIONS)).unwrap()
        })
    }

    fn measure_composite_state(&self, cpu: usize) -> Metrics {
        let create_state = |accounts| CompositeState { accounts, total_amount: 0 };
        let executor =
            self.keyed_cache.build_executor(configure_default(cpu), create_state, |state| &mut state.accounts);
        let mut producer = executor.producer();
        self.measure_rate(|key, amount| {
            let update_state = move |state: &mut CompositeState, key| {
                state.total_amount += amount;
                state.accounts.entry(key).or_default().apply_update(amount, HEAVY_ITERATIONS);
            };
            producer.update_with(key, update_state).unwrap()
        })
    }
}

impl Fixture<String> {
    /// Measures the rate with keys that are borrowed from the sender's buffer, as they are in a parsed message.
    fn measure_rate_by_str(&self, mut send_update: impl FnMut(&str, u64)) -> Metrics {
        let mut key_buffer = String::from(KEY_PREFIX);
        self.measure_rate_by_account_number(|number, amount| {
            key_buffer.truncate(KEY_PREFIX.len());
            key_buffer.push_str(number.format_into(&mut std::fmt::NumBuffer::new()));
            send_update(&key_buffer, amount);
        })
    }

    /// Each slot of the ring reuses its `String` allocation.
    fn measure_disruptor_str(&self, cpu: usize) -> Metrics {
        let mut producer = start_stateful_disruptor(&self.hash_map_cache, cpu, Self::handle_event::<HEAVY_ITERATIONS>);
        self.measure_rate_by_str(|key, amount| {
            producer.publish(|(event_key, event_amount)| {
                key.clone_into(event_key);
                *event_amount = amount;
            })
        })
    }

    fn measure_update_str(&self, cpu: usize) -> Metrics {
        let executor = self.build_keyed_executor(configure_default(cpu));
        let mut producer = executor.producer();
        self.measure_rate_by_str(|key, amount| {
            producer.update_str(key, move |account| account.apply_update(amount, HEAVY_ITERATIONS)).unwrap()
        })
    }
}

/// Starts a disruptor whose consumer runs on `cpu` and owns the map from `cache`. The last argument of `handle_event`
/// is whether the event ends a batch.
fn start_stateful_disruptor<K: AccountKey, M: Default + Send + 'static>(
    cache: &MapCache<M>,
    cpu: usize,
    mut handle_event: impl FnMut(&mut M, &(K, u64), bool) + Send + 'static,
) -> impl Producer<(K, u64)> {
    let load_map = cache.create_loader();
    let cache_slot = Arc::clone(&cache.slot);
    let init_consumer = move || {
        pin_current_thread(cpu);
        MapGuard { map: load_map(), cache_slot }
    };
    build_single_producer(QUEUE_CAPACITY, <(K, u64)>::default, BusySpin)
        .handle_events_and_state_with(
            move |guard: &mut MapGuard<M>, event, _, is_batch_end| handle_event(&mut guard.map, event, is_batch_end),
            init_consumer,
        )
        .build()
}

fn update_and_run_job(account: &mut Account, job: SumJob) {
    account.0[6] += 1;
    job.run();
}

/// Measures the latency of tasks that are sent one at a time, with no backlog.
fn measure_unloaded_latency(mut send_job: impl FnMut(u64, SumJob)) -> (&'static str, f64) {
    let mut sender = |job: SumJob| send_job(job.index % 1000, job);
    ("mid ns", measure_mid_latency_ns(&mut sender, LATENCY_SAMPLE_COUNT, SEND_INTERVAL_NS))
}

/// Measures the slowest insert while a map grows to ten million keys. Two maps are filled, because a stall of the host
/// is unlikely to recur at the same key: "twice µs" is the highest duration that one key reached in both maps.
fn measure_growth<M: Default>(insert_key: fn(&mut M, u64)) -> Metrics {
    let [(first_micros, _first_map), (second_micros, _second_map)] = [(); 2].map(|()| {
        let mut map = M::default();
        let mut previous_time = std::time::Instant::now();
        let time_insert = |key| {
            insert_key(&mut map, key);
            let now = std::time::Instant::now();
            let elapsed = now - previous_time;
            previous_time = now;
            elapsed.as_secs_f32() * 1e6
        };
        let durations_micros = Vec::from_iter((0..10_000_000).map(time_insert));
        (durations_micros, map)
    });
    let find_maximum = |combine: fn(f32, f32) -> f32| {
        first_micros.iter().zip(&second_micros).map(|(&first, &second)| combine(first, second)).fold(0.0, f32::max)
    };
    vec![("worst µs", find_maximum(f32::max).into()), ("twice µs", find_maximum(f32::min).into())]
}

pub fn create_cases() -> Vec<Case> {
    let fixtures = [("200k", 200_000), ("1M", 1_000_000), ("4M", 4_000_000)]
        .map(|(name, account_count)| (name, Fixture::<u64>::new(account_count, KeyDistribution::Uniform)));
    let mut cases = Vec::new();
    for (name, fixture) in fixtures {
        cases.extend([
            Case::new(format!("{name}: disruptor"), |cpu| fixture.measure_disruptor::<HEAVY_ITERATIONS>(cpu)),
            Case::new(format!("{name}: default"), |cpu| {
                fixture.measure_update::<HEAVY_ITERATIONS>(configure_default(cpu))
            }),
            Case::new(format!("{name}: disruptor, by hand"), |cpu| fixture.measure_prefetching_disruptor(cpu)),
            Case::new(format!("{name}: lean"), |cpu| fixture.measure_update::<HEAVY_ITERATIONS>(configure_lean(cpu))),
        ]);
    }
    let (_, million_fixture) = fixtures[1];
    let small_fixture = Fixture::<u64>::new(1000, KeyDistribution::Uniform);
    let zipf_fixture = Fixture::<u64>::new(1_000_000, KeyDistribution::Zipf);
    let string_fixture = Fixture::<String>::new(1_000_000, KeyDistribution::Uniform);
    cases.extend([
        Case::new("1M: two producers", |cpu| million_fixture.measure_two_producers(cpu)),
        Case::new("1M: mixed", |cpu| million_fixture.measure_mixed_tasks(cpu)),
        Case::new("1M: handle", |cpu| million_fixture.measure_handle_update(cpu)),
        Case::new("1M: among fields", |cpu| million_fixture.measure_composite_state(cpu)),
        Case::new("3 ns: disruptor", |cpu| million_fixture.measure_disruptor::<LIGHT_ITERATIONS>(cpu)),
        Case::new("3 ns: default", |cpu| million_fixture.measure_update::<LIGHT_ITERATIONS>(configure_default(cpu))),
        Case::new("zipf: disruptor", |cpu| zipf_fixture.measure_disruptor::<HEAVY_ITERATIONS>(cpu)),
        Case::new("zipf: default", |cpu| zipf_fixture.measure_update::<HEAVY_ITERATIONS>(configure_default(cpu))),
        Case::new("strings: disruptor", |cpu| string_fixture.measure_disruptor::<HEAVY_ITERATIONS>(cpu)),
        Case::new("strings: default", |cpu| string_fixture.measure_update::<HEAVY_ITERATIONS>(configure_default(cpu))),
        Case::new("text: disruptor", |cpu| string_fixture.measure_disruptor_str(cpu)),
        Case::new("text: default", |cpu| string_fixture.measure_update_str(cpu)),
        Case::new("1k: disruptor", |cpu| small_fixture.measure_disruptor::<HEAVY_ITERATIONS>(cpu)),
        Case::new("1k: execute", |cpu| small_fixture.measure_execute_with_latency(cpu)),
        Case::new("1k: update", |cpu| small_fixture.measure_update_with_latency(cpu)),
    ]);
    cases
}

pub fn create_growth_cases() -> Vec<Case> {
    vec![
        Case::new("growth: HashMap", |_| {
            measure_growth::<AccountHashMap<u64>>(|map, key| _ = map.insert(key, Account::default()))
        }),
        Case::new("growth: Keyed", |_| {
            measure_growth::<Keyed<_, _>>(|map, key| _ = map.insert(key, Account::default()))
        }),
        Case::new("growth: Keyed, strings", |_| {
            measure_growth::<Keyed<_, _>>(|map, key| _ = map.insert(String::from_number(key), Account::default()))
        }),
    ]
}

pub const TARGETS: &[Target] = &[
    Target::new("200k: default", "M tasks/s", "200k: disruptor", AtLeast(4.0)),
    Target::new("1M: default", "M tasks/s", "1M: disruptor", AtLeast(4.0)),
    Target::new("4M: default", "M tasks/s", "4M: disruptor", AtLeast(4.0)),
    Target::new("200k: lean", "M tasks/s", "200k: disruptor, by hand", AtLeast(1.0)),
    Target::new("1M: lean", "M tasks/s", "1M: disruptor, by hand", AtLeast(1.0)),
    Target::new("4M: lean", "M tasks/s", "4M: disruptor, by hand", AtLeast(1.0)),
    Target::new("3 ns: default", "M tasks/s", "3 ns: disruptor", AtLeast(1.5)),
    Target::new("zipf: default", "M tasks/s", "zipf: disruptor", AtLeast(1.5)),
    Target::new("strings: default", "M tasks/s", "strings: disruptor", AtLeast(1.5)),
    Target::new("text: default", "M tasks/s", "text: disruptor", AtLeast(1.5)),
    Target::new("1k: update", "M tasks/s", "1k: execute", AtLeast(1.0)),
    Target::new("1k: update", "mid ns", "1k: execute", AtMost(1.05)),
];
