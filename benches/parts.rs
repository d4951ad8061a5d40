//! Microbenchmarks of individual components: routing, observation and placement planning.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use striped_executor::placement::{Cpu, Request, Topology};
use striped_executor::{Executor, Idle, Origin, Routing};

fn bench_routing(criterion: &mut Criterion) {
    let string_keys = Vec::from_iter((0..1024).map(|index| format!("PAIR{index}/USD")));
    for stripe_count in [3, 64] {
        for (name, routing) in [("hash", Routing::Hash), ("table", Routing::Table { max_keys: 4096 })] {
            let executor = Executor::builder().stripes(stripe_count).idle(Idle::Park).routing(routing).build().unwrap();
            let mut group = criterion.benchmark_group(format!("route by {name}, {stripe_count} stripes"));
            let mut key = 0_usize;
            let mut get_next_key = move || {
                key = (key + 1) % 1024;
                black_box(key)
            };
            group.bench_function("integer", |bencher| bencher.iter(|| executor.stripe_of(get_next_key())));
            group.bench_function("string", |bencher| bencher.iter(|| executor.stripe_of(&string_keys[get_next_key()])));
        }
    }
}

fn bench_observation(criterion: &mut Criterion) {
    let executor = Executor::builder().stripes(1).build().unwrap();
    for key in 0..100_000 {
        executor.execute(key, |()| ()).unwrap();
    }
    executor.flush().unwrap();
    criterion.bench_function("clock", |bencher| bencher.iter(Origin::now));
    criterion.bench_function("stats", |bencher| bencher.iter(|| executor.stats()));
    criterion.bench_function("latency", |bencher| bencher.iter(|| executor.latency()));
    criterion.bench_function("detect_starvation", |bencher| bencher.iter(|| executor.detect_starvation()));
}

fn bench_planning(criterion: &mut Criterion) {
    let create_cpu = |id: usize| Cpu {
        id,
        core: Some(id & !1),
        l3: Some(id & !15),
        node: Some(id / 128),
        permitted: true,
        allowed: true,
        ..Cpu::default()
    };
    let topology = Topology { cpus: (0..2048).map(create_cpu).collect(), ..Topology::default() };
    let request = Request { stripes: 500, producers: 100, ..Request::default() };
    criterion
        .bench_function("plan 600 threads on 2,048 CPUs", |bencher| bencher.iter(|| topology.plan(&request).unwrap()));
}

criterion_group!(parts, bench_routing, bench_observation, bench_planning);
criterion_main!(parts);
