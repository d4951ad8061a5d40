//! The load generator, the slowest tasks and Prometheus.
#![cfg(all(feature = "load", feature = "slowest", feature = "prometheus"))]

use std::io::Write;

use striped_executor::load::{Load, Shot};
use striped_executor::{ErrorKind, Explanation, prometheus};

use crate::support::*;

#[test]
fn stall_is_measured_in_every_delayed_task_even_if_it_blocks_the_sender() {
    let executor = create_builder(1).lane_bytes(MIN_LANE_BYTES).slowest_tasks(1024).build().unwrap();
    let load = Load { rate: 2000.0, warm_up: ms(50), ..Load::default() };
    let outcome = load.run(|_| {
        let mut producer = executor.producer();
        let mut sent_count = 0;
        Ok(move |shot: Shot| {
            sent_count += 1;
            let stalling_task = move |(): &mut ()| shot.time(|| std::thread::sleep(ms(100)));
            if sent_count == 600 {
                producer.execute(0, stalling_task)?;
            } else {
                producer.execute(0, move |()| shot.time(|| ()))?;
            }
            Ok(())
        })
    });
    let times = outcome.unwrap().times;
    assert_eq!(times.response.len(), 2000, "{times}");
    assert!(times.response.value_at_quantile(0.99) > 89_000_000, "{times}");
    // The small lane blocked the sender, and that time is recorded as lag.
    assert!(times.lag.value_at_quantile(0.99) > 50_000_000, "{times}");
    executor.flush().unwrap();
    let slowest = executor.take_slowest_tasks();
    let stall = slowest.iter().find(|task| task.run >= ms(99)).unwrap();
    assert!(slowest.iter().any(|task| task.explanation == Explanation::BehindLongTask(stall.task)), "{slowest:#?}");
    assert!(executor.take_slowest_tasks().is_empty());
}

#[test]
fn sender_error_or_panic_ends_the_load_run() {
    let executor = create_builder(1).build().unwrap();
    let load = Load { senders: 2, duration: TEST_TIMEOUT, ..Load::default() };
    executor.close();
    assert_eq!(load.run(|_| Ok(|_| Ok(executor.execute(0, |()| ())?))).unwrap_err().kind(), ErrorKind::Closed);
    let result = load.run(|sender_index| {
        if sender_index == 1 {
            panic_silently("sender setup failed");
        }
        Ok(|_| Ok(()))
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Panicked);
}

/// Returns the Prometheus text exposition of two executors, one of which has a starved stripe.
fn scrape_exposition() -> String {
    let executor = create_builder(2)
        .name("a\"b\\\n")
        .starvation_threshold(ms(20))
        .on_starvation(|_| ())
        .on_recovery(|_| ())
        .build()
        .unwrap();
    let registry = prometheus::Registry::new();
    let other = create_builder(1).build().unwrap();
    for executor in [&executor, &other] {
        registry.register(Box::new(executor.prometheus_collector())).unwrap();
    }
    for _ in 0..7 {
        executor.execute_at(0, |()| std::thread::sleep(ms(1))).unwrap();
    }
    executor.flush().unwrap();
    let text = prometheus::TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
    for bucket in [r#"\n",stripe="0",le="0.0005"} 0"#, r#"\n",stripe="0",le="+Inf"} 7"#] {
        assert!(
            text.lines().any(|line| line.starts_with("striped_task_run_seconds_bucket") && line.ends_with(bucket)),
            "{text}"
        );
    }
    let _blocker = block_stripe(&executor, 1);
    let mut text = String::new();
    wait_until("the starvation gauge of stripe 1 is nonzero", || {
        text = prometheus::TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
        text.lines().any(|line| {
            line.starts_with("striped_starved_seconds") && line.contains(r#"stripe="1""#) && !line.ends_with(" 0")
        })
    });
    text
}

#[test]
fn prometheus_exports_counters_quantiles_and_starvation_with_an_escaped_name() {
    let text = scrape_exposition();
    for sample in [
        r#"completed_total{executor="a\"b\\\n",stripe="0"} 7"#,
        r#"wait_seconds_count{executor="a\"b\\\n",stripe="0"} 7"#,
        r#"quantile="0.99""#,
    ] {
        assert!(text.contains(sample), "{text}");
    }
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_exposition() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(scrape_exposition().as_bytes()).unwrap();
    let output = std::process::Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(file.reopen().unwrap())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Returns the value of the sample `name` of stripe 0, of an executor named `s`.
fn scrape_sample(registry: &prometheus::Registry, name: &str, extra_labels: &str) -> Option<String> {
    let text = prometheus::TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
    let prefix = format!(r#"striped_{name}{{executor="s",stripe="0"{extra_labels}}} "#);
    text.lines().find_map(|line| line.strip_prefix(&prefix)).map(str::to_owned)
}

#[test]
fn prometheus_has_histograms_of_timer_lateness_and_end_to_end_time() {
    let executor = create_builder(1).name("s").build().unwrap();
    let registry = prometheus::Registry::new();
    registry.register(Box::new(executor.prometheus_collector())).unwrap();
    executor.execute_after(0, ms(1), |()| ()).unwrap();
    wait_until("the timer has fired", || executor.stats().total.timers_fired == 1);
    executor.flush().unwrap();
    for (name, expected) in [("timer_lateness_seconds_bucket", "1"), ("task_end_to_end_seconds_bucket", "0")] {
        assert_eq!(scrape_sample(&registry, name, r#",le="+Inf""#).as_deref(), Some(expected), "{name}");
    }
}

#[test]
fn prometheus_shows_a_stripe_as_stopped_after_shutdown() {
    let executor = create_builder::<()>(1).name("s").build().unwrap();
    let registry = prometheus::Registry::new();
    registry.register(Box::new(executor.prometheus_collector())).unwrap();
    assert_eq!(scrape_sample(&registry, "stopped", "").as_deref(), Some("0"));
    shutdown_and_verify(executor);
    assert_eq!(scrape_sample(&registry, "stopped", "").as_deref(), Some("1"));
}
