//! Compile-fail tests of the public API.
//!
//! Each test is a pair of programs that differ in one fragment. The valid program must compile, which shows that the
//! invalid one fails because of that fragment.

macro_rules! imports {
    () => {
        "use striped_executor::*; use std::{cell::Cell, rc::Rc, sync::Arc};\n"
    };
}

macro_rules! compile_test_pair {
    ($name:ident, $prefix:literal, $valid:literal | $invalid:literal, $suffix:literal) => {
        #[doc = concat!("```no_run\n", imports!(), $prefix, $valid, $suffix, "\n```")]
        #[doc = concat!("```compile_fail\n", imports!(), $prefix, $invalid, $suffix, "\n```")]
        mod $name {}
    };
}

compile_test_pair!(
    keyed_tasks_are_send,
    "fn check_types(handle: Handle, value: ",
    "Arc" | "Rc",
    "<u8>) { handle.execute(0, |_| drop(value)); }"
);
compile_test_pair!(
    batched_tasks_are_send,
    "fn check_types(handle: Handle, value: ",
    "Arc" | "Rc",
    "<u8>) { handle.batch(|batch| batch.execute(0, |_| drop(value))); }"
);
compile_test_pair!(
    unordered_tasks_are_send,
    "fn check_types(handle: Handle, value: ",
    "Arc" | "Rc",
    "<u8>) { handle.execute_any(|| drop(value)); }"
);
compile_test_pair!(
    task_cannot_keep_borrowed_bytes,
    "fn check_types(handle: Handle<&'static [u8]>) { handle.execute_with_bytes(0, &[], |state, bytes| *state = ",
    "bytes.to_vec().leak()" | "bytes",
    "); }"
);
compile_test_pair!(
    request_tasks_are_send,
    "fn check_types(handle: Handle, value: ",
    "Arc" | "Rc",
    "<u8>) { handle.request().execute(0, |_| drop(value)).send(); }"
);
compile_test_pair!(
    request_task_cannot_keep_borrowed_bytes,
    "fn check_types(handle: Handle<&'static [u8]>) { \
     handle.request().execute_with_bytes(0, &[], |state, bytes| *state = ",
    "bytes.to_vec().leak()" | "bytes",
    ").send(); }"
);
compile_test_pair!(
    published_values_are_send,
    "fn check_types(handle: Handle) { handle.latest(|_, _: &u8, _: ",
    "Arc" | "Rc",
    "<u8>| ()); }"
);
compile_test_pair!(
    context_is_not_send,
    "fn assert_send<T: Send>() {} assert_send::<",
    "Handle" | "Context",
    "<()>>();"
);
compile_test_pair!(
    timers_of_a_send_context_are_send,
    "fn check_types(context: SendContext<()>, value: ",
    "Arc" | "Rc",
    "<u8>) { context.after(std::time::Duration::ZERO, |_| drop(value)); }"
);
compile_test_pair!(
    states_of_a_multi_key_task_are_send,
    "fn check_types(handle: Handle<",
    "Arc" | "Rc",
    "<u8>>) { handle.execute_multi([0, 1], |_| ()); }"
);
compile_test_pair!(
    ordered_results_are_send,
    "fn check_types(handle: Handle) { handle.create_ordered_channel::<",
    "Arc" | "Rc",
    "<u8>>(); }"
);
compile_test_pair!(
    context_is_not_covariant,
    "fn check_types(context: Context<fn(&u8)>) -> Context<fn(&",
    "" | "'static",
    " u8)> { context }"
);
compile_test_pair!(
    results_are_send,
    "fn check_types(handle: Handle) { handle.submit(0, |_| ",
    "Arc" | "Rc",
    "::new(1)); }"
);
compile_test_pair!(
    broadcasts_are_sync,
    "fn check_types(handle: Handle, value: ",
    "Box" | "Cell",
    "<u8>) { handle.broadcast(move |_| drop(value.clone())); }"
);
compile_test_pair!(
    final_states_are_send,
    "fn check_types(executor: Executor<",
    "Arc" | "Rc",
    "<u8>>) { executor.shutdown_with_states(); }"
);
compile_test_pair!(producer_is_not_sync, "fn assert_sync<T: Sync>() {} assert_sync::<", "Handle" | "Producer", ">();");
compile_test_pair!(
    tasks_are_static,
    "fn check_types<'a>(handle: Handle, value: &",
    "'static" | "'a",
    " u8) { handle.execute(0, move |_| _ = value.clone()); }"
);
compile_test_pair!(
    result_cannot_borrow_the_state,
    "fn check_types(handle: Handle<u8>) { handle.submit(0, |state| ",
    "*state" | "&*state",
    "); }"
);
compile_test_pair!(
    batch_cannot_escape_its_closure,
    "fn check_types(handle: Handle) { handle.batch(|batch| ",
    "drop(batch)" | "batch",
    "); }"
);
compile_test_pair!(
    batch_is_not_send,
    "fn check_types(handle: Handle) { handle.batch(|batch| std::thread::scope(|scope| _ = scope.spawn(|| ",
    "handle" | "batch",
    ".execute(0, |_| ()).unwrap()))); }"
);
compile_test_pair!(
    handle_is_not_covariant,
    "fn check_types<'a>(handle: Handle<&'static u8>) -> Handle<&",
    "'static" | "'a",
    " u8> { handle }"
);
compile_test_pair!(
    handle_is_not_contravariant,
    "fn check_types<'a>(handle: Handle<&",
    "'static" | "'a",
    " u8>) -> Handle<&'static u8> { handle }"
);
compile_test_pair!(
    producer_is_not_covariant,
    "fn check_types<'a>(producer: Producer<&'static u8>) -> Producer<&",
    "'static" | "'a",
    " u8> { producer }"
);
compile_test_pair!(
    producer_is_not_contravariant,
    "fn check_types<'a>(producer: Producer<&",
    "'static" | "'a",
    " u8>) -> Producer<&'static u8> { producer }"
);
compile_test_pair!(
    executor_is_not_covariant,
    "fn check_types(executor: Executor<fn(&u8)>) -> Executor<fn(&",
    "" | "'static",
    " u8)> { executor }"
);

compile_test_pair!(
    update_rejects_a_stripe_index_as_key,
    "fn check_types(handle: Handle<Keyed<u8, u8>>) { handle.update(",
    "0" | "At(0)",
    ", |_| ()); }"
);
compile_test_pair!(
    ahead_rejects_a_stripe_index_as_key,
    "fn check_types(handle: Handle<Keyed<u8, u8>>) { handle.execute(Ahead(",
    "0" | "At(0)",
    "), |_| ()); }"
);
compile_test_pair!(
    publish_rejects_a_stripe_index_as_key,
    "fn check_types(handle: Handle) { handle.latest(|_, _, ()| ()).publish(",
    "0" | "At(0)",
    ", ()); }"
);
