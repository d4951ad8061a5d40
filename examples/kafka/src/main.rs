//! A Kafka consumer that handles the messages of each key in order, and different keys in parallel. Start several in
//! one group, on any machines, and Kafka divides the partitions between them.
//!
//! It commits the offsets of each checkpoint once that has succeeded, and takes a checkpoint before its partitions are
//! revoked. So after a crash a message may be handled again, but none is lost.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Parser;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};
use striped_executor::{Executor, Idle, Reply};

const CHECKPOINT_PERIOD: Duration = Duration::from_millis(200);
const POLL_TIMEOUT: Duration = Duration::from_millis(20);

#[derive(Parser)]
struct Options {
    /// The address of a broker, as HOST:PORT
    broker: String,
    topic: String,
    /// Each stripe appends its messages' payloads to a file in this directory
    output_directory: PathBuf,
    #[arg(long, default_value = "striped-example")]
    group: String,
    #[arg(long, default_value_t = 2)]
    stripes: usize,
    /// A setting of librdkafka, as NAME=VALUE
    #[arg(short = 'X')]
    settings: Vec<String>,
}

/// The state of one stripe.
type Output = BufWriter<File>;

fn handle_message(output: &mut Output, payload: &[u8]) {
    // The panic poisons the stripe, and fails every later checkpoint.
    output.write_all(payload).and_then(|()| output.write_all(b"\n")).expect("cannot write to the output file");
}

#[derive(Default)]
struct Progress {
    /// For each partition with a message since the latest checkpoint, the offset after the last one submitted.
    offsets: TopicPartitionList,
    /// The checkpoint in flight, and the offsets that it covers.
    checkpoint: Option<(Reply<u64>, TopicPartitionList)>,
}

struct Service {
    executor: Executor<Output>,
    progress: Mutex<Progress>,
}

impl Service {
    fn submit_message(&self, message: &impl Message) -> anyhow::Result<()> {
        let payload = message.payload().unwrap_or_default().to_vec();
        self.executor.execute(message.key(), move |output| handle_message(output, &payload))?;
        let offsets = &mut self.progress.lock().unwrap().offsets;
        if offsets.find_partition(message.topic(), message.partition()).is_none() {
            offsets.add_partition(message.topic(), message.partition());
        }
        Ok(offsets.set_partition_offset(message.topic(), message.partition(), Offset::Offset(message.offset() + 1))?)
    }

    /// Waits for the checkpoint in flight and commits its offsets. Then starts the next, if there are new messages.
    fn advance_checkpoint(&self, consumer: &BaseConsumer<Self>) -> anyhow::Result<()> {
        let mut progress = self.progress.lock().unwrap();
        if let Some((reply, offsets)) = progress.checkpoint.take() {
            reply.wait()?;
            // A commit fails during a rebalance. That loses no message, because the partition's next owner repeats them.
            if let Err(error) = consumer.commit(&offsets, CommitMode::Sync) {
                eprintln!("cannot commit {offsets:?}: {error}");
            }
        }
        if progress.offsets.count() > 0 {
            // One number cannot describe several partitions, so the offsets are kept beside the reply.
            progress.checkpoint = Some((self.executor.start_checkpoint(0)?, std::mem::take(&mut progress.offsets)));
        }
        Ok(())
    }
}

impl ClientContext for Service {}

impl ConsumerContext for Service {
    /// The next owner of a partition must not start before this process has handled all that it took from it.
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Revoke(_) = rebalance
            && let Err(error) = self.advance_checkpoint(consumer).and_then(|()| self.advance_checkpoint(consumer))
        {
            eprintln!("the checkpoint before a rebalance has failed: {error:#}");
            std::process::exit(1);
        }
    }
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let directory = options.output_directory;
    std::fs::create_dir_all(&directory)?;
    let open_output =
        move |stripe| File::options().append(true).create(true).open(directory.join(format!("stripe-{stripe}")));
    let executor = Executor::builder::<Output>()
        .name("kafka")
        .stripes(options.stripes)
        .idle(Idle::Park)
        .on_checkpoint(|output, _| output.flush().and_then(|()| output.get_ref().sync_data()))
        .try_build_with(move |stripe| open_output(stripe).map(BufWriter::new))?;

    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &options.broker)
        .set("group.id", &options.group)
        .set("auto.offset.reset", "earliest");
    for setting in &options.settings {
        let (name, value) = setting.split_once('=').with_context(|| format!("`-X {setting}` is not NAME=VALUE"))?;
        config.set(name, value);
    }
    config.set("enable.auto.commit", "false");
    let consumer: BaseConsumer<Service> =
        config.create_with_context(Service { executor, progress: Mutex::default() })?;
    consumer.subscribe(&[&options.topic])?;

    let service = consumer.context();
    let mut checkpoint_due_at = Instant::now();
    loop {
        match consumer.poll(POLL_TIMEOUT) {
            Some(Ok(message)) => service.submit_message(&message)?,
            // librdkafka retries by itself.
            Some(Err(error)) => eprintln!("{error}"),
            None => {}
        }
        if Instant::now() >= checkpoint_due_at {
            service.advance_checkpoint(&consumer)?;
            checkpoint_due_at = Instant::now() + CHECKPOINT_PERIOD;
        }
    }
}
