//! Runs two consumers against librdkafka's mock cluster on the loopback, and kills one of them.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

const TOPIC: &str = "events";
const GROUP: &str = "test";
const PARTITION_COUNT: u64 = 4;
/// A multiple of `PARTITION_COUNT`, so that each key has one partition.
const KEY_COUNT: u64 = 32;
const TIMEOUT: Duration = Duration::from_secs(120);

struct ConsumerProcess {
    child: Child,
    output_directory: PathBuf,
}

impl ConsumerProcess {
    fn start(broker: &str, output_directory: &Path) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_striped-kafka-example"));
        command.args([broker, TOPIC]).arg(output_directory).args(["--group", GROUP]);
        command.args(["-Xsession.timeout.ms=6000", "-Xheartbeat.interval.ms=200", "-Xfetch.wait.max.ms=20"]);
        Self { child: command.spawn().unwrap(), output_directory: output_directory.into() }
    }

    /// Returns the numbers of the messages in each stripe's file, without an incomplete last line.
    fn read_outputs(&self) -> [Vec<u64>; 2] {
        [0, 1].map(|stripe| {
            let text =
                std::fs::read_to_string(self.output_directory.join(format!("stripe-{stripe}"))).unwrap_or_default();
            text.split_inclusive('\n').filter_map(|line| Some(line.strip_suffix('\n')?.parse().unwrap())).collect()
        })
    }

    fn count_messages(&self) -> usize {
        self.read_outputs().iter().map(Vec::len).sum()
    }
}

impl Drop for ConsumerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Message `number` is at offset `number / PARTITION_COUNT` of partition `number % PARTITION_COUNT`.
struct Feed {
    producer: BaseProducer,
    message_count: u64,
}

impl Feed {
    fn send_messages(&mut self) {
        for number in self.message_count..self.message_count + KEY_COUNT {
            let (key, payload) = ((number % KEY_COUNT).to_string(), number.to_string());
            let record = BaseRecord::to(TOPIC).key(&key).payload(&payload).partition((number % PARTITION_COUNT) as i32);
            self.producer.send(record).unwrap();
        }
        self.producer.flush(TIMEOUT).unwrap();
        self.message_count += KEY_COUNT;
    }
}

#[track_caller]
fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let started_at = Instant::now();
    while !condition() {
        assert!(started_at.elapsed() < TIMEOUT, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Returns the numbers of the messages before the group's committed offsets.
fn list_committed_messages(observer: &BaseConsumer) -> BTreeSet<u64> {
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_range(TOPIC, 0, PARTITION_COUNT as i32 - 1);
    let mut numbers = BTreeSet::new();
    for entry in observer.committed_offsets(partitions, TIMEOUT).unwrap().elements() {
        if let Offset::Offset(end_offset) = entry.offset() {
            numbers.extend((0..end_offset as u64).map(|offset| offset * PARTITION_COUNT + entry.partition() as u64));
        }
    }
    numbers
}

fn list_handled_messages(consumers: &[ConsumerProcess]) -> BTreeSet<u64> {
    consumers.iter().flat_map(ConsumerProcess::read_outputs).flatten().collect()
}

#[test]
fn no_message_is_lost_or_committed_early_when_one_of_two_consumers_is_killed() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic(TOPIC, PARTITION_COUNT as i32, 1).unwrap();
    let broker = cluster.bootstrap_servers();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &broker);
    let mut feed = Feed { producer: config.create().unwrap(), message_count: 0 };
    let observer: BaseConsumer = config.set("group.id", GROUP).create().unwrap();
    let directory = tempfile::tempdir().unwrap();

    // The second consumer joins late, so that partitions are revoked from the first while messages arrive.
    let mut consumers = Vec::new();
    for index in 0..2 {
        consumers.push(ConsumerProcess::start(&broker, &directory.path().join(index.to_string())));
        wait_until("the new consumer has handled messages", || {
            feed.send_messages();
            let committed_messages = list_committed_messages(&observer);
            assert!(committed_messages.is_subset(&list_handled_messages(&consumers)), "an offset was committed early");
            consumers[index].count_messages() > 200
        });
    }
    feed.send_messages();
    consumers[0].child.kill().unwrap();
    feed.send_messages();

    let all_messages = BTreeSet::from_iter(0..feed.message_count);
    wait_until("every offset is committed", || list_committed_messages(&observer) == all_messages);
    assert_eq!(list_handled_messages(&consumers), all_messages);
    for numbers in consumers.iter().flat_map(ConsumerProcess::read_outputs) {
        // A partition that changes its owner may repeat messages, or continue after the other process's.
        let mut latest_by_key = HashMap::new();
        let mut seen_numbers = BTreeSet::new();
        let mut reversal_count = 0;
        for number in numbers.into_iter().filter(|&number| seen_numbers.insert(number)) {
            reversal_count += u64::from(latest_by_key.insert(number % KEY_COUNT, number) > Some(number));
        }
        // The surviving consumer may restart each key once from an offset that the killed one had not committed.
        assert!(reversal_count <= latest_by_key.len() as u64, "{reversal_count} messages are out of order");
    }
}
