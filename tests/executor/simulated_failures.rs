//! How a simulation reports errors and panics, and what happens when its thread exits.

use std::cell::OnceCell;

use striped_executor::{Builder, ErrorKind, Executor, PanicPolicy, Simulation};

use crate::simulation::{HOUR, create_simulated_builder};
use crate::support::*;

#[test]
fn an_error_names_only_the_seed_of_its_own_executor() {
    let simulation = Simulation::seeded(7);
    let simulated = create_simulated_builder(&simulation, 1).build().unwrap();
    let threaded = create_builder(1).build().unwrap();
    let _later_simulation = Simulation::seeded(8);
    let [threaded_messages, simulated_messages] = [threaded, simulated].map(|executor| {
        let panic_error = executor.submit(0, |()| panic_silently("planned")).unwrap().wait().unwrap_err();
        executor.close();
        [panic_error.to_string(), executor.execute(0, |()| ()).unwrap_err().to_string()]
    });
    assert!(threaded_messages.iter().all(|text| !text.contains("seeded")), "{threaded_messages:?}");
    assert!(simulated_messages.iter().all(|text| text.ends_with("seeded(7)`")), "{simulated_messages:?}");
}

#[test]
fn simulation_dropped_at_thread_exit_cancels_its_tasks_and_rejects_later_ones() {
    thread_local! {
        static THREAD_SIMULATION: OnceCell<(Executor, Simulation)> = const { OnceCell::new() };
    }
    for panics_in_drop in [false, true] {
        let tokens = TokenCounter::default();
        let token = tokens.create_token();
        let build = move || {
            // Destructors run in the reverse order of first use, so this one runs after the library's own.
            THREAD_SIMULATION.with(|cell| {
                let simulation = Simulation::new();
                let executor = create_simulated_builder(&simulation, 1).build().unwrap();
                let mut producer = executor.producer();
                let capture = panics_in_drop.then(|| PanicsOnDrop);
                producer.execute(0, move |()| drop(capture)).unwrap();
                let reply = producer.submit(0, move |()| drop(token)).unwrap();
                let (executor, _) = cell.get_or_init(|| (executor, simulation));
                (producer, reply, executor.handle())
            })
        };
        let (mut producer, reply, handle) = std::thread::spawn(build).join().unwrap();
        assert_eq!(producer.execute(0, |()| ()).unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(reply.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(handle.stats().total.cancelled, 2);
        assert!(handle.is_terminated());
        assert_eq!(tokens.live_count(), 0);
    }
}

#[test]
fn panic_propagates_to_the_driving_thread_unless_a_handler_or_policy_is_set() {
    type DriveFn = fn(&Simulation, Executor<u8>);
    let drive_methods: [DriveFn; 6] = [
        |simulation, _executor| simulation.run_until_idle(),
        |simulation, _executor| simulation.advance(HOUR),
        |_, executor| _ = executor.flush(),
        |_, executor| _ = executor.submit(0, |_| ()).unwrap().wait(),
        |_, executor| _ = executor.shutdown(),
        |_, executor| drop(executor),
    ];
    let submit_methods: [fn(&Executor<u8>); 2] = [
        |executor| executor.execute(0, |_| panic_silently("a failed assertion")).unwrap(),
        |executor| executor.execute_any(|| panic_silently("a failed assertion")).unwrap(),
    ];
    let run_case = |builder: Builder<u8>, submit: fn(&Executor<u8>), drive: DriveFn| {
        let simulation = Simulation::seeded(3);
        let builder = builder.stripes(1).on_error(|_| ()).simulated(&simulation);
        let executor = builder.build_with(|_| 0).unwrap();
        submit(&executor);
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drive(&simulation, executor)))
    };
    for (submit, drive) in submit_methods.into_iter().flat_map(|submit| drive_methods.map(|drive| (submit, drive))) {
        let message = run_case(Executor::builder(), submit, drive).unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains("a failed assertion"), "{message}");
        assert!(message.contains("seeded(3)"), "{message}");
        assert!(run_case(Executor::builder().on_panic(|_| ()), submit, drive).is_ok());
        assert!(run_case(Executor::builder().panic_policy(PanicPolicy::Poison), submit, drive).is_ok());
    }
}
