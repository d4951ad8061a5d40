//! Encodes recordings in Perfetto's format. Only the fields of its `Trace` message that slice tracks need are defined.

use std::cmp::Reverse;
use std::collections::HashMap;

use prost::Message;

use crate::metrics::{Activity, Explanation, RecordedSpan, WaitExplainer};
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::runtime::Core;
use crate::task::TaskName;

const SLICE_BEGIN: u32 = 1;
const SLICE_END: u32 = 2;

/// A trace of one packet. The concatenation of encoded traces is also a valid trace.
#[derive(Message)]
struct Trace {
    #[prost(message, optional, tag = "1")]
    packet: Option<TracePacket>,
}

#[derive(Message)]
struct TracePacket {
    #[prost(uint64, optional, tag = "8")]
    timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    trusted_packet_sequence_id: u32,
    #[prost(message, optional, tag = "11")]
    track_event: Option<TrackEvent>,
    #[prost(message, optional, tag = "60")]
    track_descriptor: Option<TrackDescriptor>,
}

#[derive(Message)]
struct TrackDescriptor {
    #[prost(uint64, tag = "1")]
    uuid: u64,
    #[prost(string, tag = "2")]
    name: String,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(message, repeated, tag = "4")]
    debug_annotations: Vec<DebugAnnotation>,
    #[prost(uint32, tag = "9")]
    r#type: u32,
    #[prost(uint64, tag = "11")]
    track_uuid: u64,
    #[prost(string, tag = "23")]
    name: String,
}

#[derive(Message)]
struct DebugAnnotation {
    #[prost(uint64, optional, tag = "3")]
    uint_value: Option<u64>,
    #[prost(string, optional, tag = "6")]
    string_value: Option<String>,
    #[prost(string, tag = "10")]
    name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SpanBoundary {
    /// Contains the index of the span that begins.
    Begin(usize),
    End,
}

/// Returns the boundaries of one worker's `spans`, with their timestamps, in chronological order.
///
/// An end event closes the innermost open slice, so slices must nest. A gap that is closed by a wait ends within the
/// task that waits, and is truncated at that task's start. So is any other span that ends within a later one.
fn nest_spans(spans: &[RecordedSpan]) -> Vec<(Ticks, SpanBoundary)> {
    let mut indices = Vec::from_iter(0..spans.len());
    // Outer spans sort first. Spans are recorded as they end, so if two have equal times, the later one is the outer.
    indices.sort_by_key(|&index| (spans[index].span.started_at, Reverse(spans[index].span.ended_at), Reverse(index)));
    let mut boundaries = Vec::with_capacity(2 * spans.len());
    let mut open_end_times = Vec::<Ticks>::new();
    for index in indices {
        let start = spans[index].span.started_at;
        let end = spans[index].span.ended_at.max(start);
        while let Some(open_end) = open_end_times.pop_if(|open_end| *open_end <= start || *open_end < end) {
            boundaries.push((open_end.min(start), SpanBoundary::End));
        }
        boundaries.push((start, SpanBoundary::Begin(index)));
        open_end_times.push(end);
    }
    boundaries.extend(open_end_times.into_iter().rev().map(|end| (end, SpanBoundary::End)));
    boundaries
}

/// Caches each task's name with its call site, by the address of its `TaskName`.
#[derive(Default)]
struct NameCache(HashMap<*const TaskName, String>);

impl NameCache {
    fn format_name(&mut self, name: &TaskName) -> String {
        self.0.entry(std::ptr::from_ref(name)).or_insert_with(|| name.format_with_call_site()).clone()
    }
}

/// Formats `explanation`. If it names a task or hook, that name is replaced by `blocker_name` with its call site.
fn format_explanation(explanation: Explanation, blocker_name: Option<&TaskName>, name_cache: &mut NameCache) -> String {
    let text = explanation.to_string();
    match (explanation, blocker_name) {
        (Explanation::BehindLongTask(short_name) | Explanation::BehindHook(short_name), Some(blocker_name)) => {
            text.replace(&format!("`{short_name}`"), &format!("`{}`", name_cache.format_name(blocker_name)))
        }
        _ => text,
    }
}

/// Returns the annotations of each of one worker's `spans`: the wait time and its cause for a task, and otherwise none.
fn annotate_spans(spans: &[RecordedSpan], clock: &Clock, name_cache: &mut NameCache) -> Vec<Vec<DebugAnnotation>> {
    let explainer = WaitExplainer::default();
    let needs_explanation = true;
    let mut recorded_since = spans.first().map_or(Ticks::ZERO, |first| first.span.started_at);
    let mut annotations = Vec::with_capacity(spans.len());
    for &RecordedSpan { activity, span, name } in spans {
        if activity == Activity::Gap {
            recorded_since = span.ended_at;
        }
        let Some((explanation, blocker_name)) = explainer.process_span(activity, span, name, needs_explanation) else {
            annotations.push(Vec::new());
            continue;
        };
        let is_wait_mostly_recorded = span.submitted_at.midpoint(span.started_at) >= recorded_since;
        let cause = if explanation == Explanation::LongItself || is_wait_mostly_recorded {
            format_explanation(explanation, blocker_name, name_cache)
        } else {
            "not recorded".into()
        };
        let wait_ns = clock.ns_between(span.submitted_at, span.started_at);
        annotations.push(vec![
            DebugAnnotation { name: "wait_ns".into(), uint_value: Some(wait_ns), string_value: None },
            DebugAnnotation { name: "cause".into(), uint_value: None, string_value: Some(cause) },
        ]);
    }
    annotations
}

fn append_packet(bytes: &mut Vec<u8>, packet: TracePacket) {
    let trace = Trace { packet: Some(TracePacket { trusted_packet_sequence_id: 1, ..packet }) };
    trace.encode(bytes).expect("encoding into a `Vec` cannot run out of capacity");
}

/// Encodes a trace with one track for each worker. Timestamps are nanoseconds since the start of the earliest span.
pub(super) fn encode_trace(core: &Core, tracks: &[Vec<RecordedSpan>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut name_cache = NameCache::default();
    let trace_start = tracks.iter().flatten().map(|recorded| recorded.span.started_at).min().unwrap_or(Ticks::ZERO);
    for ((worker_index, spans), track_uuid) in tracks.iter().enumerate().zip(1..) {
        let track_name = format!("{}: {}", core.name, core.format_role(worker_index));
        let track_descriptor = Some(TrackDescriptor { uuid: track_uuid, name: track_name });
        append_packet(&mut bytes, TracePacket { track_descriptor, ..Default::default() });
        let mut annotations = annotate_spans(spans, &core.clock, &mut name_cache);
        for (ticks, boundary) in nest_spans(spans) {
            let event = match boundary {
                SpanBoundary::Begin(index) => TrackEvent {
                    r#type: SLICE_BEGIN,
                    track_uuid,
                    name: name_cache.format_name(spans[index].name),
                    debug_annotations: std::mem::take(&mut annotations[index]),
                },
                SpanBoundary::End => TrackEvent { r#type: SLICE_END, track_uuid, ..Default::default() },
            };
            let timestamp = Some(core.clock.ns_between(trace_start, ticks));
            append_packet(&mut bytes, TracePacket { timestamp, track_event: Some(event), ..Default::default() });
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::SpanBoundary::{Begin, End};
    use super::*;
    use crate::metrics::Span;

    fn compute_boundaries(spans: &[(Activity, u64, u64)]) -> Vec<(u64, SpanBoundary)> {
        const NAME: &TaskName = &TaskName::new("");
        let spans = spans.iter().map(|&(activity, start, end)| RecordedSpan {
            activity,
            span: Span::between(Ticks(start), Ticks(end)),
            name: NAME,
        });
        nest_spans(&Vec::from_iter(spans)).into_iter().map(|(ticks, boundary)| (ticks.0, boundary)).collect()
    }

    #[test]
    fn gap_that_ends_within_a_task_is_truncated_at_the_task_start() {
        let boundaries =
            compute_boundaries(&[(Activity::Gap, 1, 12), (Activity::Wait, 12, 300), (Activity::Task, 10, 308)]);
        assert_eq!(boundaries, [(1, Begin(0)), (10, End), (10, Begin(2)), (12, Begin(1)), (300, End), (308, End)]);
    }

    #[test]
    fn with_equal_times_a_task_encloses_its_wait_and_not_the_next_task() {
        let boundaries = compute_boundaries(&[(Activity::Wait, 1, 5), (Activity::Task, 1, 5), (Activity::Task, 5, 9)]);
        assert_eq!(boundaries, [(1, Begin(1)), (1, Begin(0)), (5, End), (5, End), (5, Begin(2)), (9, End)]);
    }
}
