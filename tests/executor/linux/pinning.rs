use striped_executor::placement::{Intent, leave_stripe_cpus, spawn_unpinned};
use striped_executor::{ErrorKind, Executor, Placement};

use super::*;
use crate::support::*;

fn get_stripe_affinities(executor: &Executor) -> Vec<Vec<usize>> {
    executor.broadcast(|()| get_affinity(0)).wait().unwrap()
}

#[test]
fn kernel_reports_a_stripe_as_pinned_before_its_state_is_built_and_after_a_panic() {
    let cpus = Vec::from_iter(get_affinity(0).into_iter().rev().take(4));
    let builder = create_builder(1).cores(cpus.clone()).panic_policy(striped_executor::PanicPolicy::Continue);
    let executor = builder.build_with(|_| get_affinity(0)).unwrap();
    executor.broadcast(|_| panic_silently("on every stripe")).wait().unwrap_err();
    let affinities = executor.broadcast(|initial_affinity| (initial_affinity.clone(), get_affinity(0))).wait().unwrap();
    assert_eq!(affinities, Vec::from_iter(cpus.iter().map(|&cpu| (vec![cpu], vec![cpu]))));
    assert_eq!(Vec::from_iter(executor.stats().stripes.iter().filter_map(|stripe| stripe.cpu)), cpus);
}

#[test]
fn duplicate_absent_or_out_of_range_cpu_is_an_error() {
    let valid_cpu = get_affinity(0)[0];
    for invalid_cpu in [1023, 1024, 8191, 8192, usize::MAX] {
        let error = create_builder(1).cores([valid_cpu, invalid_cpu]).build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        assert!(error.to_string().starts_with(&format!("cannot pin stripe 1 to CPU {invalid_cpu}:")), "{error}");
    }
    assert!(create_builder(1).cores([valid_cpu, valid_cpu]).build().unwrap_err().to_string().contains("twice"));
}

#[test]
fn automatic_placement_gives_a_cpu_to_one_stripe_of_the_process_and_leaves_the_surplus_unpinned() {
    run_in_child(|| {
        let cpus = get_affinity(0);
        let first = create_builder(1).build().unwrap();
        let second = create_builder(cpus.len() + 1).build().unwrap();
        let stats = [first.stats().stripes, second.stats().stripes].concat();
        let mut pinned_cpus = Vec::from_iter(stats.iter().filter_map(|stripe| stripe.cpu));
        pinned_cpus.sort_unstable();
        assert_eq!(pinned_cpus, cpus);
        assert!(stats[cpus.len()..].iter().all(|stripe| stripe.placement == Placement::Surplus));
        assert!(second.stats().to_string().contains("more stripes than free CPUs"));
        assert_eq!(get_stripe_affinities(&second).pop().unwrap(), cpus);

        let freed_cpu = stats[0].cpu;
        shutdown_and_verify(first);
        assert_eq!(create_builder(1).build().unwrap().stats().stripes[0].cpu, freed_cpu);
    });
}

#[test]
fn threads_do_not_inherit_the_builder_affinity_and_unpinned_threads_avoid_stripe_cpus() {
    run_in_child(|| {
        let cpus = get_affinity(0);
        let last_cpu = *cpus.last().unwrap();
        set_affinity(0, &[last_cpu]);
        set_affinity(std::process::id() as i32, &[last_cpu]);
        let executor = create_builder(1).name("pool").cores([last_cpu]).helpers(1..=1).build().unwrap();
        let spare_cpus = if cpus.len() > 1 { &cpus[..cpus.len() - 1] } else { &cpus };
        assert_eq!(get_affinity(wait_for_thread("pool-h0")), spare_cpus);
        wait_until("the monitor has moved to the spare CPUs", || {
            get_affinity(wait_for_thread("pool-monitor")) == spare_cpus
        });
        shutdown_and_verify(executor);

        let mut pinned_cpus = get_stripe_affinities(&create_builder(cpus.len()).build().unwrap()).concat();
        pinned_cpus.sort_unstable();
        assert_eq!(pinned_cpus, cpus);
    });
}

#[test]
fn on_one_cpu_nothing_spins() {
    let cpu = get_affinity(0)[0];
    run_in_child_with(&["taskset", "-c", &cpu.to_string()], || {
        let executor = create_builder(4).build().unwrap();
        let placements = Vec::from_iter(executor.stats().stripes.iter().map(|stripe| stripe.placement));
        assert_eq!(
            placements,
            [Placement::PinnedWithoutSpinning, Placement::Surplus, Placement::Surplus, Placement::Surplus]
        );
        assert_eq!(get_stripe_affinities(&executor), [[cpu]; 4]);
        for key in 0..50_000 {
            executor.execute(key, |()| ()).unwrap();
        }
        assert_eq!(shutdown_and_verify(executor).completed, 50_004);
    });
}

#[test]
fn a_producer_is_pinned_by_the_plan_and_a_spawned_thread_can_leave_its_stripe() {
    run_in_child(|| {
        let cpus = get_affinity(0);
        let build_result = create_builder(1).producers(1).build();
        if cpus.len() < 2 {
            let error = build_result.unwrap_err().to_string();
            assert!(error.starts_with("2 hot threads need as many cores"), "{error}");
            return;
        }
        let executor = build_result.unwrap();
        let stripe_cpu = executor.plan().stripes[0];
        let producer_cpu = executor.pin_producer(0).unwrap();
        assert_eq!(get_stripe_affinities(&executor), vec![vec![stripe_cpu]]);
        assert_eq!(get_affinity(0), vec![producer_cpu]);
        assert_eq!(executor.plan().producers[0], producer_cpu);
        assert_eq!(executor.pin_producer(1).unwrap_err().kind(), ErrorKind::Invalid);
        let leave_and_compare = || {
            let inherited_affinity = get_affinity(0);
            leave_stripe_cpus().unwrap();
            (inherited_affinity, get_affinity(0))
        };
        let reply = executor.submit(0, move |()| std::thread::spawn(leave_and_compare).join().unwrap());
        let other_cpus = Vec::from_iter(cpus.iter().copied().filter(|&cpu| cpu != stripe_cpu));
        assert_eq!(reply.unwrap().wait().unwrap(), (vec![stripe_cpu], other_cpus));
        let error = create_builder(2).intent(Intent::Cpus(vec![producer_cpu])).build().unwrap_err().to_string();
        assert!(error.contains("the list has 1"), "{error}");
    });
}

#[test]
fn cpu_reserved_by_another_process_is_avoided_or_rejected() {
    run_in_child(|| {
        let lock_directory = tempfile::tempdir().unwrap();
        let create_reserving_builder = || create_builder(1).reserve_cpus_in(lock_directory.path());
        let first = create_reserving_builder().build().unwrap();
        let preferred_cpu = first.stats().stripes[0].cpu.unwrap();
        // A lock belongs to an open file description, so this file behaves like that of another process.
        let foreign_lock =
            std::fs::File::open(lock_directory.path().join(format!("cpu-{preferred_cpu}.lock"))).unwrap();
        assert!(foreign_lock.try_lock().is_err());
        shutdown_and_verify(first);
        foreign_lock.try_lock().unwrap();
        assert_ne!(create_reserving_builder().build().unwrap().stats().stripes[0].cpu, Some(preferred_cpu));
        assert!(
            create_reserving_builder()
                .cores([preferred_cpu])
                .build()
                .unwrap_err()
                .to_string()
                .contains("has reserved it")
        );
    });
}

#[test]
fn too_few_cpus_are_logged_once_or_are_an_error_with_strict_placement() {
    let cpu = get_affinity(0)[0];
    let stderr = run_in_child_with(&["taskset", "-c", &cpu.to_string()], || {
        let error = create_builder(2).strict_placement(true).build().unwrap_err().to_string();
        assert!(error.contains("1 of 2 stripes found no free CPU"), "{error}");
        assert!(error.contains("too little CPU time"), "{error}");
        for _ in 0..2 {
            drop(create_builder(2).name("books").build().unwrap());
        }
    });
    assert!(stderr.is_none_or(|text| text.matches("books: 1 of 2 stripes found no free CPU").count() == 1));
}

#[test]
#[cfg_attr(striped_emulated, ignore = "an emulator has no seccomp")]
fn where_pinning_is_forbidden_automatic_stripes_run_unpinned_and_a_named_cpu_is_an_error() {
    run_in_child(|| {
        let deny_action = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
        filter_system_calls(&[libc::SYS_sched_setaffinity], deny_action, libc::SECCOMP_RET_ALLOW);
        let executor = create_builder(1).build().unwrap();
        let stripe = &executor.stats().stripes[0];
        assert_eq!(stripe.placement, Placement::Unsupported);
        assert_eq!(stripe.cpu, None);
        assert!(executor.plan().to_string().contains("can't pin"));
        executor.submit(0, |()| leave_stripe_cpus()).unwrap().wait().unwrap().unwrap();
        let error = create_builder(1).cores([get_affinity(0)[0]]).build().unwrap_err();
        let source = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<std::io::Error>());
        assert!(error.to_string().starts_with("cannot pin stripe 0"), "{error}");
        assert_eq!(source.unwrap().raw_os_error(), Some(libc::EPERM));
    });
}

#[test]
fn thread_pool_started_with_spawn_unpinned_can_use_every_spare_cpu() {
    run_in_child(|| {
        let mut spare_cpus = get_affinity(0);
        let executor = create_builder(1).build().unwrap();
        if spare_cpus.len() > 1 {
            spare_cpus.retain(|&cpu| cpu != executor.plan().stripes[0]);
        }
        let get_pool_affinities = || rayon::broadcast(|_| get_affinity(0));
        let affinities = executor
            .submit(0, move |()| spawn_unpinned(get_pool_affinities).unwrap().join().unwrap())
            .unwrap()
            .wait()
            .unwrap();
        assert_eq!(affinities[0], spare_cpus);
        // A CPU quota may reduce the number of threads.
        assert_eq!(affinities.len(), spare_cpus.len().min(std::thread::available_parallelism().unwrap().get()));
    });
}
