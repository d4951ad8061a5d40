//! Interval logs whose output is full, slow or failing.
#![cfg(feature = "interval-log")]

use std::io::{self, BufWriter, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use base64::Engine;
use striped_executor::hdrhistogram::Histogram;
use striped_executor::hdrhistogram::serialization::Deserializer;
use striped_executor::hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use striped_executor::{ErrorKind, Executor, IntervalLog};

use crate::support::*;

/// An in-memory output of limited capacity. Like a file, it accepts a partial write if the whole buffer does not fit.
#[derive(Clone, Default)]
struct MockDisk {
    bytes: Log<u8>,
    capacity: Arc<AtomicUsize>,
    failed_write_count: Arc<AtomicUsize>,
}

impl MockDisk {
    fn with_capacity(capacity: usize) -> Self {
        Self { capacity: Arc::new(capacity.into()), ..Self::default() }
    }

    fn remove_limit(&self) {
        self.capacity.store(usize::MAX, SeqCst);
    }

    /// Returns the number of tasks logged under `tag`. Panics if a line is incomplete.
    fn count_tasks(&self, tag: &str) -> u64 {
        let count_samples = |entry| match entry {
            LogEntry::Interval(line) if line.tag().unwrap().as_str() == tag => {
                let bytes = base64::prelude::BASE64_STANDARD.decode(line.encoded_histogram()).unwrap();
                let histogram: Histogram<u64> = Deserializer::new().deserialize(&mut &bytes[..]).unwrap();
                histogram.len()
            }
            _ => 0,
        };
        IntervalLogIterator::new(&self.bytes.to_vec()).map(|entry| count_samples(entry.unwrap())).sum()
    }
}

impl Write for MockDisk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let free_bytes = self.capacity.load(SeqCst) - self.bytes.len();
        if free_bytes == 0 {
            self.failed_write_count.fetch_add(1, SeqCst);
            return Err(io::ErrorKind::StorageFull.into());
        }
        let written_bytes = bytes.len().min(free_bytes);
        for &byte in &bytes[..written_bytes] {
            self.bytes.push(byte);
        }
        Ok(written_bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn run_tasks(executor: &Executor, task_count: u64) {
    for key in 0..task_count {
        executor.execute(key, |()| ()).unwrap();
    }
    executor.flush().unwrap();
}

#[test]
fn log_content_is_independent_of_the_offset_at_which_the_disk_filled() {
    let mut histogram = Histogram::<u64>::new(3).unwrap();
    histogram += 1500;
    let write_log = |capacity| {
        let disk = MockDisk::with_capacity(capacity);
        let mut log = IntervalLog::new(disk.clone(), UNIX_EPOCH);
        let mut write_interval =
            |start| log.write(ms(start), ms(1), &[("wait", &histogram), ("run", &histogram)]).is_ok();
        let first_interval_bytes = write_interval(0).then(|| disk.bytes.len());
        disk.remove_limit();
        assert!(write_interval(1));
        (first_interval_bytes, String::from_utf8(disk.bytes.to_vec()).unwrap())
    };
    let (first_interval_bytes, expected_text) = write_log(usize::MAX);
    for capacity in 0..first_interval_bytes.unwrap() {
        assert_eq!(write_log(capacity), (None, expected_text.clone()));
    }
}

#[test]
fn interval_log_records_every_task_once_after_a_temporarily_full_disk() {
    for (capacity, is_buffered) in [(0, false), (0, true), (300, false), (300, true), (1000, false)] {
        let disk = MockDisk::with_capacity(capacity);
        let errors = Log::default();
        let output: Box<dyn Write + Send> =
            if is_buffered { Box::new(BufWriter::new(disk.clone())) } else { Box::new(disk.clone()) };
        let executor = create_builder(2).interval_log(output, ms(2)).on_error(errors.create_handler()).build().unwrap();
        run_tasks(&executor, 100);
        assert_eq!(errors.wait_for_entries(1)[0].kind(), ErrorKind::Io);
        run_tasks(&executor, 23);
        let failed_write_count = disk.failed_write_count.load(SeqCst);
        wait_until("the write has been retried", || disk.failed_write_count.load(SeqCst) > failed_write_count + 3);
        disk.remove_limit();
        shutdown_and_verify(executor);
        assert_eq!(disk.count_tasks("wait"), 123, "{capacity}, {is_buffered}");
        assert_eq!(disk.count_tasks("run"), 123, "{capacity}, {is_buffered}");
        assert_eq!(errors.len(), 1, "{capacity}, {is_buffered}");
    }
}

/// An output that calls its closure on each write and discards the data.
struct CallbackWriter<F>(F);

impl<F: FnMut()> Write for CallbackWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.0)();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn stalled_interval_log_blocks_neither_alarms_nor_shutdown_timeout() {
    let write_started = Gate::default();
    let release_writer = Gate::default();
    let alarms = Log::default();
    let writer_started = write_started.clone();
    let writer_release = release_writer.clone();
    let disk = CallbackWriter(move || {
        writer_started.open();
        writer_release.wait();
    });
    let builder =
        create_builder(1).starvation_threshold(ms(20)).on_starvation(alarms.create_handler()).on_recovery(|_| ());
    let executor = builder.interval_log(disk, ms(1)).build().unwrap();
    write_started.wait();
    let blocker = block_stripe(&executor, 0);
    assert_eq!(alarms.wait_for_entries(1)[0].stripe, 0);
    drop(blocker);
    executor.close();
    executor.wait_terminated(None).unwrap();
    verify_report(executor.shutdown_timeout(ms(10)).unwrap());
    release_writer.open();
}

#[test]
fn interval_log_output_and_error_handler_can_each_shut_down_the_executor() {
    for from_error_handler in [false, true] {
        let executor_slot = Arc::new(Mutex::new(None::<Executor>));
        let reports = Log::default();
        let callback_slot = Arc::clone(&executor_slot);
        let callback_reports = reports.clone();
        let build_finished = Gate::default();
        let callback_gate = build_finished.clone();
        let shut_down = move || {
            callback_gate.wait();
            let executor = callback_slot.lock().unwrap().take();
            if let Some(executor) = executor {
                callback_reports.push(executor.shutdown());
            }
        };
        let builder = if from_error_handler {
            create_builder(1)
                .interval_log(CallbackWriter(|| panic_silently("write failed")), ms(1))
                .on_error(move |_| shut_down())
        } else {
            create_builder(1).interval_log(CallbackWriter(shut_down), ms(1))
        };
        *executor_slot.lock().unwrap() = Some(builder.build().unwrap());
        build_finished.open();
        verify_report(reports.wait_for_entries(1).remove(0));
    }
}

#[test]
fn stalled_interval_log_does_not_block_the_last_interval_of_another_log() {
    let release_writer = Gate::default();
    let healthy_disk = MockDisk::with_capacity(usize::MAX);
    let writer_release = release_writer.clone();
    let builder = create_builder(1).interval_log(CallbackWriter(move || writer_release.wait()), TEST_TIMEOUT * 2);
    let executor = builder.interval_log(healthy_disk.clone(), TEST_TIMEOUT * 2).build().unwrap();
    run_tasks(&executor, 100);
    executor.close();
    wait_until("the healthy log is written", || healthy_disk.bytes.len() > 0);
    release_writer.open();
    shutdown_and_verify(executor);
    assert_eq!(healthy_disk.count_tasks("run"), 100);
}

#[test]
fn a_panic_in_the_drop_of_an_interval_logs_output_is_reported_before_shutdown_returns() {
    let panics_on_drop = PanicsOnDrop;
    let errors = Log::default();
    let output = CallbackWriter(move || _ = std::hint::black_box(&panics_on_drop));
    shutdown_and_verify(
        create_builder(1).interval_log(output, TEST_TIMEOUT).on_error(errors.create_handler()).build().unwrap(),
    );
    let errors = errors.to_vec();
    std::assert_matches!(&errors[..], [error] if error.to_string().contains("in drop"));
}
