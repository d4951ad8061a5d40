#!/usr/bin/env python3
"""Runs the loom models. With --weaken, it also runs a mutation test: in a copy of the source, it weakens each ordering
or check that a protocol depends on, one at a time, and expects the corresponding models to fail."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

PROJECT_ROOT = Path(__file__).resolve().parent.parent
TARGET_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR", PROJECT_ROOT / "target")).resolve() / "loom"
MODEL_MODULES = ("protocols", "overload", "conflation", "replay")
FENCE = "fence(SeqCst);"
# The full path, because some files do not import it.
RELAXED_PATH = "std::sync::atomic::Ordering::Relaxed"


class Weakening(NamedTuple):
    """Replaces the first `original` in the first function `function_name` of `source_path`, which is relative to src/.
    At least one model whose name starts with `model_prefix` must then fail."""

    source_path: str
    function_name: str
    original: str
    replacement: str
    model_prefix: str


ACQUIRE_LOAD_TO_RELAXED = (".load(Acquire)", ".load(Relaxed)")
REMOVE_FENCE = (FENCE, "")

WEAKENINGS = [Weakening(*row) for row in [
    ("sync/slot.rs", "take_pending_value", "NO_CELL, AcqRel", "NO_CELL, Relaxed", "slot_"),
    ("sync/slot.rs", "take_pending_value", "false, Release", "false, Relaxed", "slot_"),
    ("sync/slot.rs", "allocate_cell", *ACQUIRE_LOAD_TO_RELAXED, "slot_"),
    ("sync/slot.rs", "replace", "new_index, Release", "new_index, Relaxed", "slot_"),
    ("sync/rendezvous.rs", "lend", "decrement, AcqRel", "decrement, Release", "rendezvous_"),
    ("sync/rendezvous.rs", "lend", "decrement, AcqRel", "decrement, Acquire", "rendezvous_"),
    ("sync/rendezvous.rs", "finish_job", "stage, Release", "stage, Relaxed", "rendezvous_"),
    ("sync/rendezvous.rs", "reclaim_value", *ACQUIRE_LOAD_TO_RELAXED, "rendezvous_"),
    ("sync/rendezvous.rs", "try_withdraw", "word & NOT_ARRIVED_MASK != 0", "word & HAS_RUN == 0", "rendezvous_"),
    ("sync/result_ring.rs", "publish", "filled_state, Release", "filled_state, Relaxed", "result_ring_"),
    ("sync/result_ring.rs", "publish_with_flags", "), AcqRel)", "), Acquire)", "result_ring_"),
    ("sync/result_ring.rs", "poll_value", *ACQUIRE_LOAD_TO_RELAXED, "result_ring_"),
    ("sync/result_ring.rs", "poll_value", "POSITION_SHIFT, AcqRel", "POSITION_SHIFT, Acquire", "result_ring_"),
    ("sync/result_ring.rs", "drop_endpoint", "ABANDONED, AcqRel", "ABANDONED, Release", "result_ring_"),
    ("runtime/checkpoint/member.rs", "post_gates", "self.stripes[stripe].doorbell.notify(Signals::CHECKPOINT);", "",
     "checkpoint_"),
    ("runtime/checkpoint/member.rs", "start_checkpoint", "stripe.require_access_check();", "", "checkpoint_"),
    ("runtime/lifecycle.rs", "check_access", " && !self.checkpoints.is_in_flight()", "", "checkpoint_"),
    ("sync/doorbell.rs", "notify", "signals.0, Release", "signals.0, Relaxed", "new_lane_is_found"),
    ("sync/doorbell.rs", "take_signals", "0, Acquire", "0, Relaxed", "new_lane_is_found"),
    ("sync/oneshot.rs", "poll", *ACQUIRE_LOAD_TO_RELAXED, "oneshot_"),
    ("sync/oneshot.rs", "drop", "SENT, AcqRel", "SENT, Acquire", "oneshot_"),
    ("sync/oneshot.rs", "try_transition", "new, AcqRel", "new, Acquire", "oneshot_"),
    ("sync/mpmc.rs", "publish_value", "FULL, Release", "FULL, Relaxed", "mpmc_"),
    ("sync/mpmc.rs", "take_value", "EMPTY, Release", "EMPTY, Relaxed", "mpmc_"),
    ("sync/mpmc.rs", "load_state", *ACQUIRE_LOAD_TO_RELAXED, "mpmc_"),
    ("sync/mailbox.rs", "post", "(Release, ", "(Relaxed, ", "mailbox_"),
    ("sync/mailbox.rs", "take_all", ", Acquire)", ", Relaxed)", "mailbox_"),
    ("os/barrier.rs", "try_fence_all_threads", *REMOVE_FENCE, "draining_runs_or_rejects_a_keyed"),
    ("pool/ledger.rs", "record_worker_finish", "+ 1, Release", "+ 1, Relaxed", "flush_"),
    ("pool/ledger.rs", "count_unfinished", *ACQUIRE_LOAD_TO_RELAXED, "flush_"),
    # This fence has a `cfg` attribute, which needs a statement to apply to.
    ("pool/ledger.rs", "record_submit", FENCE, "();", "draining_runs_or_rejects_an_unordered"),
    ("pool/shared.rs", "notify_task_queued", *REMOVE_FENCE, "stealing_"),
    ("pool/shared.rs", "park", *REMOVE_FENCE, "stealing_"),
    ("lane/header.rs", "publish", "self.0, Release", "self.0, Relaxed", "lane_publishes"),
    ("lane/header.rs", "load", *ACQUIRE_LOAD_TO_RELAXED, "lane_publishes"),
    ("lane/writer/mod.rs", "load_state_with_fence", *REMOVE_FENCE, "parking_loses"),
    ("lane/writer/mod.rs", "load_state_with_fence", *REMOVE_FENCE, "draining_runs_or_rejects_a_keyed"),
    ("lane/writer/mod.rs", "load_state_with_fence", *REMOVE_FENCE, "access_check_"),
    ("lane/writer/mod.rs", "count_submit", "+ 1, Release", "+ 1, Relaxed", "order_holds_within"),
    ("lane/writer/admission.rs", "run_access_check", *REMOVE_FENCE, "poisoned_"),
    ("lane/reader/mod.rs", "enable_notifications", *REMOVE_FENCE, "parking_loses"),
    ("lane/reader/mod.rs", "count_backlog", *ACQUIRE_LOAD_TO_RELAXED, "order_holds_within"),
    ("lane/reader/mod.rs", "run_tasks", " || slice.doorbell.is_signalled()", "", "order_holds_when"),
    ("lane/reader/reclaim.rs", "try_retire", "VACANT, Release", "VACANT, Relaxed", "lane_reuses"),
    ("lane/reader/reclaim.rs", "reclaim_idle_memory", "barrier::try_fence_all_threads()", "true", "reclaiming_"),
    ("lane/reader/reclaim.rs", "complete_reclaim", "!self.is_idle()", "false", "reclaiming_"),
    ("lane/reader/reclaim.rs", "complete_reclaim", "(Release, ", "(Relaxed, ", "reclaiming_"),
    ("lane/registry.rs", "require_access_check", *REMOVE_FENCE, "poisoned_"),
    ("lane/stamp.rs", "make_stamp_with", "lane_count > 1", "lane_count > 2", "order_holds_while"),
    ("lane/status.rs", "set_finished_count", "total, Release", "total, Relaxed", "flush_"),
    ("lane/status.rs", "get_finished_count", *ACQUIRE_LOAD_TO_RELAXED, "flush_"),
    ("lane/status.rs", "set_committed_count", "total, Release", "total, Relaxed", "flush_"),
    ("lane/status.rs", "get_committed_count", *ACQUIRE_LOAD_TO_RELAXED, "flush_"),
    ("lane/status_table.rs", "claim_status", *ACQUIRE_LOAD_TO_RELAXED, "lane_reuses"),
    ("lane/status_table.rs", "mark_unused", ", Release)", ", Relaxed)", "flush_"),
    ("lane/status_table.rs", "iter_in_use", *ACQUIRE_LOAD_TO_RELAXED, "flush_"),
    ("wait/graph.rs", "is_in_deadlock_cycle", "Some(edge.confirmed_version) >= last_insertion", "true",
     "cycle_with_a_stale_edge"),
    ("runtime/lifecycle.rs", "set_queue_flags", "registry.require_access_check()", "_ = registry", "access_check_"),
    ("runtime/stripe_status.rs", "wake_when", "self.doorbell.notify(Signals::WAITERS);", "", "waiter_for_capacity"),
    ("stripe/inbox/mod.rs", "run_oldest_first", "u64::from(was_head_seen)", "1", "order_holds_across"),
    ("stripe/inbox/mod.rs", "is_another_lane_busy", "index != self.current_index", "index == usize::MAX",
     "order_holds_across"),
    ("stripe/inbox/maintenance.rs", "make_idle_lanes_dormant", " && lane.reader.count_backlog() == 0", "",
     "order_holds_while_a_lane_becomes_dormant"),
]]


def run_cargo_test(project_directory, *arguments, **subprocess_options):
    environment = os.environ | {
        "RUSTFLAGS": "--cfg striped_loom",
        "CARGO_TARGET_DIR": str(TARGET_DIRECTORY),
        "RUST_BACKTRACE": "0",
        # Each weakening changes only one line, so incremental builds are much faster.
        "CARGO_INCREMENTAL": "1",
    }
    profile_options = ["--config", 'profile.dev.package."*".opt-level=2', "--config", "profile.dev.debug=false"]
    command = ["cargo", "test", *profile_options, "-p", "striped-executor", "--lib", *arguments]
    return subprocess.run(command, cwd=project_directory, env=environment, check=False, text=True, **subprocess_options)


def apply_weakening(source_code, weakening):
    """Returns `source_code` with `weakening` applied. Exits if the function or the original text is missing."""
    function_pattern = rf"^( *)(pub(\([^)]*\))? )?(unsafe )?fn {weakening.function_name}\b.*?^\1}}"
    function_match = re.search(function_pattern, source_code, re.S | re.M)
    if function_match is None or weakening.original not in function_match[0]:
        sys.exit(
            f"{weakening.source_path} has no function `{weakening.function_name}` that contains "
            f"`{weakening.original}`; update WEAKENINGS"
        )
    replacement = weakening.replacement.replace("Relaxed", RELAXED_PATH)
    weakened_function = function_match[0].replace(weakening.original, replacement, 1)
    return source_code[: function_match.start()] + weakened_function + source_code[function_match.end() :]


def find_undetected_weakenings(filter_pattern):
    """Tests each weakening whose path or model prefix matches `filter_pattern`. Returns those that fail no model."""
    project_copy = TARGET_DIRECTORY / "weakened"
    shutil.rmtree(project_copy, ignore_errors=True)
    ignored_names = shutil.ignore_patterns("target", ".git")
    shutil.copytree(PROJECT_ROOT, project_copy, ignore=ignored_names, copy_function=shutil.copy)

    undetected_weakenings = []
    for weakening in WEAKENINGS:
        if not re.search(filter_pattern, f"{weakening.source_path} {weakening.model_prefix}"):
            continue
        path = project_copy / "src" / weakening.source_path
        source_code = path.read_text()
        path.write_text(apply_weakening(source_code, weakening))
        test_filters = [f"models::{module}::{weakening.model_prefix}" for module in MODEL_MODULES]
        result = run_cargo_test(project_copy, "--", *test_filters, capture_output=True)
        path.write_text(source_code)

        location = f"{weakening.source_path}, {weakening.function_name}"
        if not re.search(r"^running [1-9]", result.stdout, re.M):
            sys.exit(f"no model with the prefix `{weakening.model_prefix}` ran for {location}:\n{result.stderr}")
        is_detected = result.returncode != 0
        status = "caught" if is_detected else "MISSED"
        print(f"{status}  {location}: `{weakening.original.strip()}`, by {weakening.model_prefix}", flush=True)
        if not is_detected:
            undetected_weakenings.append(weakening)
    return undetected_weakenings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--weaken",
        nargs="?",
        const=".",
        metavar="PATTERN",
        help="also check that each weakening fails a model; PATTERN selects weakenings by source path or model prefix",
    )
    filter_pattern = parser.parse_args().weaken
    if filter_pattern:
        # Detect an outdated entry before the build, which takes minutes.
        for weakening in WEAKENINGS:
            apply_weakening((PROJECT_ROOT / "src" / weakening.source_path).read_text(), weakening)
    if run_cargo_test(PROJECT_ROOT, "models::").returncode != 0:
        sys.exit("a model failed")
    if filter_pattern and (undetected_weakenings := find_undetected_weakenings(filter_pattern)):
        function_names = ", ".join(weakening.function_name for weakening in undetected_weakenings)
        sys.exit(f"no model detected the weakening of: {function_names}")


if __name__ == "__main__":
    main()
