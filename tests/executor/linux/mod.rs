//! Guarantees that depend on the Linux kernel. A test that could affect other tests runs in a child process.

mod diagnosis;
mod failed_setup;
mod overload;
mod pinning;
mod privileges;
mod resources;
#[cfg(feature = "stack")]
mod stacks;
mod system_calls;
mod thread_replacement;

use std::process::Command;
use std::time::{Duration, Instant};

/// Runs `test` in a child process that is started through the `wrapper` command, such as `taskset`. Returns the child's
/// standard error in the parent, and `None` in the child.
pub fn run_in_child_with(wrapper: &[&str], test: impl FnOnce()) -> Option<String> {
    if std::env::var_os("STRIPED_TEST_CHILD").is_some() {
        test();
        return None;
    }
    let test_name = std::thread::current().name().unwrap().to_owned();
    let emulator = std::env::var("STRIPED_TEST_EMULATOR").unwrap_or_default();
    let mut command = Command::new("timeout");
    command
        .args(["--signal=KILL", "300"])
        .args(wrapper)
        .args(emulator.split_whitespace())
        .arg(std::env::current_exe().unwrap());
    let output = command
        .args([&test_name, "--exact", "--nocapture", "--include-ignored"])
        .env("STRIPED_TEST_CHILD", "1")
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}\n{stdout}{stderr}", output.status);
    assert!(stdout.contains("1 passed"), "{}\n{stdout}{stderr}", output.status);
    Some(stderr.into_owned())
}

pub fn run_in_child(test: impl FnOnce()) {
    run_in_child_with(&[], test);
}

/// Returns whether the test runs under a sanitizer or an emulator.
pub fn is_instrumented() -> bool {
    cfg!(striped_instrumented)
}

/// Returns the CPUs that `thread_id` may run on. A `thread_id` of 0 is the calling thread.
pub fn get_affinity(thread_id: i32) -> Vec<usize> {
    // SAFETY: an all-zero set is valid, and the kernel writes no more than its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        assert_eq!(libc::sched_getaffinity(thread_id, size_of_val(&set), &mut set), 0);
        (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

pub fn set_affinity(thread_id: i32, cpus: &[usize]) {
    // SAFETY: an all-zero set is valid, and the kernel reads no more than its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        for &cpu in cpus.iter() {
            libc::CPU_SET(cpu, &mut set);
        }
        assert_eq!(libc::sched_setaffinity(thread_id, size_of_val(&set), &set), 0);
    }
}

/// Installs a seccomp filter that returns `action` for `calls` and `default_action` for all other system calls. It
/// applies to the calling thread and the threads that it starts later.
pub fn filter_system_calls(calls: &[libc::c_long], action: u32, default_action: u32) {
    let create_instruction = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = [create_instruction(libc::BPF_RET, 0, default_action); 8];
    filter[0] = create_instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0);
    for (index, &call) in calls.iter().enumerate() {
        filter[1 + index] = create_instruction(libc::BPF_JMP | libc::BPF_JEQ, 5 - index as u8, call as u32);
    }
    filter[7] = create_instruction(libc::BPF_RET, 0, action);
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // SAFETY: the kernel copies the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program), 0);
    }
}

pub fn get_thread_id() -> i32 {
    // SAFETY: `gettid` has no preconditions.
    unsafe { libc::gettid() }
}

/// Terminates the calling thread without unwinding, as a faulty C library might.
pub fn exit_thread() {
    // SAFETY: this is unsound in general. In these tests, the discarded stack frames hold nothing that is borrowed by
    // another thread.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
}

/// Returns the ID and name of each thread of this process.
pub fn list_threads() -> Vec<(i32, String)> {
    let entries = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let read_thread = |entry: std::fs::DirEntry| {
        let name = std::fs::read_to_string(entry.path().join("comm")).ok()?;
        Some((entry.file_name().to_str()?.parse().ok()?, name.trim().to_owned()))
    };
    entries.filter_map(read_thread).collect()
}

/// Waits until a thread called `name` exists, and returns its ID.
pub fn wait_for_thread(name: &str) -> i32 {
    let find_thread = || list_threads().into_iter().find(|thread| thread.1 == name);
    crate::support::wait_until(&format!("thread `{name}` exists"), || find_thread().is_some());
    find_thread().unwrap().0
}

/// The resource usage of the whole process over an interval.
#[derive(Debug)]
pub struct Usage {
    pub elapsed: Duration,
    pub cpu_time: Duration,
    /// Voluntary context switches. A busy host adds only involuntary ones.
    pub sleep_count: u64,
}

impl Usage {
    /// Sleeps for at least `duration`, and returns the usage of the other threads during that time.
    pub fn measure_for(duration: Duration) -> Self {
        let start = Instant::now();
        let cpu_time_before = read_clock(libc::CLOCK_PROCESS_CPUTIME_ID);
        let sleeps_before = get_rusage(libc::RUSAGE_SELF).ru_nvcsw;
        std::thread::sleep(duration);
        let sleep_count = (get_rusage(libc::RUSAGE_SELF).ru_nvcsw - sleeps_before) as u64;
        let cpu_time = read_clock(libc::CLOCK_PROCESS_CPUTIME_ID) - cpu_time_before;
        Self { elapsed: start.elapsed(), cpu_time, sleep_count }
    }

    /// Asserts that no thread spun, and that the process slept at most `max_sleeps_per_second` times per second.
    #[track_caller]
    pub fn assert_idle(&self, max_sleeps_per_second: u64) {
        let max_cpu_time = self.elapsed / if is_instrumented() { 4 } else { 20 };
        let max_sleep_count = self.elapsed.as_secs_f64() * max_sleeps_per_second as f64;
        assert!(self.cpu_time < max_cpu_time, "{self:?}");
        assert!(self.sleep_count as f64 <= max_sleep_count, "{self:?}");
    }
}

pub fn get_rusage(target: libc::c_int) -> libc::rusage {
    // SAFETY: all zeros is a valid `rusage`, and the kernel writes one.
    unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(target, &mut usage), 0);
        usage
    }
}

/// Waits until the kernel reports every other thread of this process as asleep.
pub fn wait_until_other_threads_sleep() {
    let is_asleep = |id: i32| match std::fs::read_to_string(format!("/proc/self/task/{id}/status")) {
        Ok(status) => status.contains("State:\tS"),
        // The thread has exited.
        Err(_) => true,
    };
    crate::support::wait_until("every other thread is asleep", || {
        list_threads().into_iter().all(|(id, _)| id == get_thread_id() || is_asleep(id))
    });
}

/// Returns the value in KiB of `field`, such as `VmLck:`, in `/proc/self/status`.
pub fn read_status_kib(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

pub fn get_thread_cpu_time() -> Duration {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes one `timespec`.
    assert_eq!(unsafe { libc::clock_gettime(clock, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
