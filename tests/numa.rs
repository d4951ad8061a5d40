//! Runs inside the two-node guest that `tools/numa-guest.sh` boots: the nodes have CPUs 0-3 and 4-7, each core has two
//! threads, and CPUs 6 and 7 are isolated. The guest's clock counts instructions, so host stalls do not advance it.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::mem::DropGuard;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use striped_executor::placement::{Intent, Topology, pin_current_thread, spawn_unpinned};
use striped_executor::{At, Builder, Executor, Idle, Placement};

/// Returns the NUMA node of the page at `address`, as reported by the kernel rather than by the library.
fn get_page_node<T>(address: *const T) -> i32 {
    let page = address.addr() & !4095;
    let mut node = -1;
    // SAFETY: with no target nodes, the kernel reads one address and writes one status.
    assert_eq!(unsafe { libc::syscall(libc::SYS_move_pages, 0, 1, &raw const page, 0, &raw mut node, 0) }, 0);
    node
}

fn get_stripe_cpus(executor: &Executor<Vec<u8>>) -> Vec<i32> {
    // SAFETY: `sched_getcpu` has no preconditions.
    executor.broadcast(|_| unsafe { libc::sched_getcpu() }).wait().unwrap()
}

/// Returns a state large enough that the allocator maps new pages instead of reusing ones that another thread touched.
fn create_state(_stripe: usize) -> Vec<u8> {
    let mut state = vec![0; 40 << 20];
    state[20 << 20] = 1;
    state
}

fn build_executor(stripe_count: usize, intent: Intent) -> Executor<Vec<u8>> {
    Executor::builder().name("guest").stripes(stripe_count).intent(intent).build_with(create_state).unwrap()
}

/// Counts the pages of the mappings that prefer `node`. The result is indexed by the node that holds the pages.
fn count_bound_pages(node: usize) -> [u64; 2] {
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    let words =
        || maps.lines().filter(|line| line.contains(&format!(" prefer:{node} "))).flat_map(str::split_whitespace);
    ["N0=", "N1="].map(|prefix| words().filter_map(|word| word.strip_prefix(prefix)?.parse::<u64>().ok()).sum())
}

fn run_doctor() -> String {
    let output = Command::new("stripectl").args(["doctor", "--pid", &std::process::id().to_string()]).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_stripes_and_their_pages_are_placed_as_planned() {
    let packed = build_executor(3, Intent::Pack);
    let cores = BTreeSet::from_iter(get_stripe_cpus(&packed).iter().map(|cpu| cpu / 2));
    assert_eq!(cores, BTreeSet::from([0, 1, 2]), "each stripe must have its own non-isolated core");
    drop(packed);
    assert_eq!(get_stripe_cpus(&build_executor(2, Intent::Spread)), [2, 4]);
    assert_eq!(get_stripe_cpus(&build_executor(2, Intent::Isolated)), [6, 7]);

    pin_current_thread(1).unwrap();
    let executor = build_executor(1, Intent::Isolated);
    assert_eq!(get_stripe_cpus(&executor), [6]);
    let before = count_bound_pages(1);
    // The lane is created and filled from a thread on node 0.
    let mut producer = executor.producer();
    for key in 0..10_000 {
        producer.execute(key, |_| ()).unwrap();
    }
    assert_eq!(get_page_node(&std::hint::black_box(create_state(0))[20 << 20]), 0);
    assert_eq!(count_bound_pages(1), [0, before[1] + 32]);
    assert_eq!(producer.submit(At(0), |state| get_page_node(&state[20 << 20])).unwrap().wait().unwrap(), 1);

    let report = run_doctor();
    println!("{report}");
    let pages = format!(
        "ok      pages on node 1: {} pages of lanes and histograms are there, and 0 elsewhere",
        count_bound_pages(1)[1]
    );
    for line in
        ["ok      isolcpus", "ok      stripe guest-0: pinned to CPU 6, node 1", "warn    virtualisation", &pages]
    {
        assert!(report.contains(line), "the report lacks `{line}`");
    }

    // The report must show a stripe on a sibling CPU, and pages that were migrated outside the library.
    let sibling = Executor::builder().name("late").cores([7]).idle(Idle::Park).build().unwrap();
    assert_eq!(sibling.stats().stripes[0].placement, Placement::Pinned);
    // SAFETY: the kernel reads one word of each mask, and changes no contents.
    assert!(unsafe { libc::syscall(libc::SYS_migrate_pages, 0, 64, &2_u64, &1_u64) } >= 0);
    let report = run_doctor();
    assert!(report.contains("warn    stripe guest-0: on CPU 6, sharing a core with late-0"), "{report}");
    assert!(report.contains("warn    pages on node 1"), "{report}");

    drop(producer);
    drop(sibling);
    drop(executor);
    assert_eq!(count_bound_pages(1), [0, 0], "freed memory must not keep its NUMA policy");
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_locked_memory_is_on_the_node_of_its_stripe() {
    pin_current_thread(1).unwrap();
    let executor = Executor::builder().cores([6]).lock_memory(true).build().unwrap();
    let before = count_bound_pages(1);
    let mut producer = executor.producer();
    for key in 0..10_000 {
        producer.execute(key, |_| ()).unwrap();
    }
    let after = count_bound_pages(1);
    // SAFETY: `munlockall` has no preconditions.
    unsafe { libc::munlockall() };
    assert_eq!(after, [0, before[1] + 32]);
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_stripes_under_a_small_quota_do_not_spin() {
    let write_cgroup_file = |file: &str, text: &str| std::fs::write(format!("/sys/fs/cgroup/{file}"), text).unwrap();
    write_cgroup_file("cgroup.subtree_control", "+cpu +cpuset");
    std::fs::create_dir("/sys/fs/cgroup/small").unwrap();
    write_cgroup_file("small/cpu.max", "150000 100000");
    write_cgroup_file("small/cpuset.cpus", "0-3");
    write_cgroup_file("small/cgroup.procs", "0");
    let placements =
        Vec::from_iter(build_executor(2, Intent::Pack).stats().stripes.iter().map(|stripe| stripe.placement));
    let cpuset_error = Executor::builder().cores([5]).build().map(drop).unwrap_err().to_string();
    write_cgroup_file("cgroup.procs", "0");
    assert_eq!(placements, [Placement::PinnedWithoutSpinning; 2]);
    assert!(cpuset_error.contains("CPU 5: it is outside the cgroup's cpuset"), "{cpuset_error}");
}

/// Enough tasks for 1.5 s, because the supervisor rereads the quota once per second.
const QUOTA_TASK_COUNT: u64 = 75;
/// Enough tasks for the stripe to detect a feed, even if one of them is late.
const WARM_UP_TASK_COUNT: u64 = 32;
const MEASURED_TASK_COUNT: u64 = 30;

/// Returns an executor with one stripe, on an isolated CPU.
fn build_isolated(builder: Builder) -> Executor {
    assert!(Topology::of_this_host().unwrap().cpus_where(|cpu| cpu.isolated).contains(&6), "CPU 6 must be isolated");
    builder.cores([6]).build().unwrap()
}

/// Submits `task_count` tasks, 20 ms apart, and returns how many found the stripe parked.
fn count_parked_in_feed(executor: &Executor, task_count: u64) -> u64 {
    let before = executor.stats().total.found_parked;
    for key in 0..task_count {
        std::thread::sleep(Duration::from_millis(20));
        executor.execute(key, |()| ()).unwrap();
    }
    executor.flush().unwrap();
    executor.stats().total.found_parked - before
}

/// Submits `leading_task_count` tasks, then returns whether the stripe is spinning for most of the measured tasks.
///
/// While one CPU spins, the emulator delays about 1% of tasks beyond the maximum gap of a feed. That makes the stripe
/// park for a few tasks, whereas a stripe that has not detected a feed parks for all of them.
fn is_spinning_during_feed(executor: &Executor, leading_task_count: u64) -> bool {
    count_parked_in_feed(executor, leading_task_count);
    let parked_count = count_parked_in_feed(executor, MEASURED_TASK_COUNT);
    println!("{parked_count} of {MEASURED_TASK_COUNT} tasks found the stripe parked");
    parked_count < MEASURED_TASK_COUNT / 2
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_default_idle_policy_spins_during_a_feed_and_parks_after_it() {
    let executor = build_isolated(Executor::builder());
    assert!(is_spinning_during_feed(&executor, WARM_UP_TASK_COUNT));
    let stats = executor.stats().stripes.remove(0);
    assert!(stats.found_parked > 0, "the stripe must park until it has detected the feed");
    assert_eq!(stats.parked_share(), stats.found_parked as f64 / (WARM_UP_TASK_COUNT + MEASURED_TASK_COUNT) as f64);
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(count_parked_in_feed(&executor, 1), 1, "the stripe must park after the feed ends");
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_a_stripe_parks_while_another_thread_uses_its_cpu_and_spins_again_afterwards() {
    let executor = build_isolated(Executor::builder());
    count_parked_in_feed(&executor, WARM_UP_TASK_COUNT);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pin_current_thread(6).unwrap();
            while !is_done.load(Relaxed) {
                std::hint::spin_loop();
            }
        });
        let _stop_guard = DropGuard::new(&is_done, |is_done| is_done.store(true, Relaxed));
        assert!(!is_spinning_during_feed(&executor, 10));
    });
    assert!(is_spinning_during_feed(&executor, WARM_UP_TASK_COUNT));
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_real_time_stripe_does_not_spin_for_a_feed() {
    let executor = build_isolated(Executor::builder().real_time_priority(1));
    assert!(!is_spinning_during_feed(&executor, WARM_UP_TASK_COUNT));
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_explicitly_pinned_stripe_spins_for_a_feed_only_within_the_cpu_quota() {
    write_file("/sys/fs/cgroup/cgroup.subtree_control", "+cpu");
    std::fs::create_dir("/sys/fs/cgroup/feed").unwrap();
    write_file("/sys/fs/cgroup/feed/cgroup.procs", "0");
    let executor = build_isolated(Executor::builder());
    let spins_without_quota = is_spinning_during_feed(&executor, WARM_UP_TASK_COUNT);
    write_file("/sys/fs/cgroup/feed/cpu.max", "150000 100000");
    let spins_with_quota = is_spinning_during_feed(&executor, QUOTA_TASK_COUNT);
    write_file("/sys/fs/cgroup/cgroup.procs", "0");
    assert!(spins_without_quota);
    assert!(!spins_with_quota);
}

fn write_file(file: &str, text: &str) {
    std::fs::write(file, text).unwrap_or_else(|error| panic!("{file}: {error}"));
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_two_processes_take_separate_cpus_while_there_are_enough() {
    let get_planned_cpus = |executor: &Executor| executor.plan().stripes.clone();
    if std::env::var_os("OTHER_PROCESS").is_some() {
        let executor = Executor::builder().stripes(2).build().unwrap();
        eprintln!("{:?}", get_planned_cpus(&executor));
        // Keep the CPUs until the parent kills this process or closes its standard input.
        let _ = std::io::stdin().read(&mut [0]);
        return;
    }
    let mut child = Command::new("busybox");
    child.args(["taskset", "-c", "0-5", "numa", "--ignored", "--nocapture", "two_processes"]).env("OTHER_PROCESS", "1");
    let mut child = child.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let child_cpus = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let build_strict = |stripe_count| Executor::builder().stripes(stripe_count).strict_placement(true).build();
    let own_cpus = get_planned_cpus(&build_strict(4).unwrap());
    assert_eq!(own_cpus.len(), 4, "{own_cpus:?} {child_cpus}");
    assert!(own_cpus.iter().all(|cpu| !child_cpus.contains(&cpu.to_string())), "{own_cpus:?} {child_cpus}");
    assert!(build_strict(5).unwrap_err().to_string().contains("another executor has a hot thread on CPU"));
    assert_eq!(get_planned_cpus(&Executor::builder().stripes(6).build().unwrap()).len(), 6);
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(format!("{:?}", get_planned_cpus(&build_strict(2).unwrap())), child_cpus);
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_planned_producers_keep_their_cpus() {
    let executors = [(); 2].map(|()| Executor::builder().stripes(1).producers(1).build().unwrap());
    assert_eq!(BTreeSet::from_iter(executors.iter().flat_map(|executor| executor.plan().hot_cpus())).len(), 4);
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_nothing_waits_for_the_cpu_of_a_real_time_stripe_that_never_yields() {
    let create_spinning_builder =
        |cpu| Executor::builder().cores([cpu]).idle(Idle::Spin).real_time_priority(10).huge_pages(true);
    let executor = create_spinning_builder(6).build().unwrap();
    let report = run_doctor();
    assert!(report.contains("warn    real-time throttling"), "{report}");
    assert!(report.contains("fair server takes 50 ms"), "{report}");
    // Apply the fix that `stripectl doctor` recommends. From here on, any wait for CPU 6 would block forever.
    write_file("/proc/sys/kernel/sched_rt_runtime_us", "-1");
    write_file("/sys/kernel/debug/sched/fair_server/cpu6/runtime", "0");
    assert!(run_doctor().contains("ok      real-time throttling"));

    let first_submit = || executor.submit(0, |()| ()).unwrap().wait().unwrap();
    std::thread::scope(|scope| scope.spawn(first_submit).join().unwrap());
    // SAFETY: `sched_getcpu` has no preconditions.
    let get_current_cpu = || unsafe { libc::sched_getcpu() };
    let thread = executor.submit(0, move |()| spawn_unpinned(get_current_cpu)).unwrap().wait().unwrap().unwrap();
    assert!(thread.join().unwrap() < 6);
    assert_eq!(
        get_stripe_cpus(&build_executor(1, Intent::Node(0))).len(),
        1,
        "a second executor must be able to bind its memory"
    );
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_partition_isolated_at_run_time_is_detected() {
    let get_isolated_cpus = || Topology::of_this_host().unwrap().cpus_where(|cpu| cpu.isolated);
    assert_eq!(get_isolated_cpus(), [6, 7]);
    write_file("/sys/fs/cgroup/cgroup.subtree_control", "+cpuset");
    std::fs::create_dir("/sys/fs/cgroup/late").unwrap();
    write_file("/sys/fs/cgroup/late/cpuset.cpus", "5");
    write_file("/sys/fs/cgroup/late/cpuset.cpus.partition", "isolated");
    let isolated_cpus = get_isolated_cpus();
    write_file("/sys/fs/cgroup/late/cpuset.cpus.partition", "member");
    std::fs::remove_dir("/sys/fs/cgroup/late").unwrap();
    assert_eq!(isolated_cpus, [5, 6, 7]);
}

#[test]
#[ignore = "needs the guest of tools/numa-guest.sh"]
fn numa_guest_order_is_preserved_after_the_clocksource_changes_from_tsc() {
    const CLOCKSOURCE_PATH: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    let (error_sender, error_receiver) = std::sync::mpsc::channel();
    let builder = Executor::builder().stripes(1).on_error(move |error| error_sender.send(error.to_string()).unwrap());
    let executor = builder.build_with(|_| Vec::new()).unwrap();
    let mut producers = [executor.producer(), executor.producer()];
    write_file(CLOCKSOURCE_PATH, "acpi_pm");
    let reported_error = error_receiver.recv_timeout(Duration::from_secs(30));
    for number in 0..1000 {
        producers[number % 2].execute(0, move |numbers| numbers.push(number)).unwrap();
    }
    let numbers = executor.submit(0, std::mem::take).unwrap().wait().unwrap();
    write_file(CLOCKSOURCE_PATH, "tsc");
    assert!(reported_error.unwrap().contains("no longer uses the time-stamp counter"));
    assert_eq!(numbers, Vec::from_iter(0..1000));
}
