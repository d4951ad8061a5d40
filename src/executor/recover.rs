//! The method of `Handle` that repairs a poisoned stripe.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::error::{Error, ErrorKind, TaskStatus, catch_panic};
use crate::health::HealthStage;
use crate::primitives::fence;
use crate::runtime::{WorkerContext, get_current_worker};
use crate::submit::{At, Handle, Reply, make_stripe_index_error};
use crate::sync::Signals;
use crate::task::PaddedState;

impl<S: 'static> Handle<S> {
    /// Runs `repair` on the state of a [poisoned](crate::PanicPolicy::Poison) stripe, on that stripe's thread, and
    /// returns its result. `repair` may modify the state or replace it. The queued tasks then resume in order.
    ///
    /// It can be called from any thread, and from [`on_panic`](crate::Builder::on_panic).
    ///
    /// If the executor uses [checkpoints](Self::start_checkpoint), it also accepts a stripe that has lost work under another
    /// policy, unless it is called from that stripe. `repair` then runs as an urgent task. Later checkpoints can succeed again.
    ///
    /// ```
    /// # use striped_executor::{ErrorKind, Executor};
    /// let executor = Executor::builder().stripes(1).build_with(|_| [100_i64, 0])?;
    /// let debit_then_panic = |accounts: &mut [i64; 2]| {
    ///     accounts[0] -= 30;
    ///     panic!("the ledger is offline");
    /// };
    /// executor.submit("account", debit_then_panic)?.wait().unwrap_err();
    /// assert_eq!(executor.execute("account", |_| ()).unwrap_err().kind(), ErrorKind::Poisoned);
    ///
    /// executor.recover(0, |accounts| accounts[0] += 30)?;
    /// assert_eq!(executor.submit("account", |accounts| *accounts)?.wait()?, [100, 0]);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// - [`ErrorKind::Invalid`] if `stripe` is out of range or is not poisoned. Of two concurrent callers, only one
    ///   repairs it.
    /// - [`ErrorKind::Panicked`] if `repair` panics. The stripe stays poisoned.
    /// - [`ErrorKind::Closed`] if a shutdown has abandoned the state.
    pub fn recover<T: Send + 'static>(
        &self,
        stripe: usize,
        repair: impl FnOnce(&mut S) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let core = self.core();
        let status = core.stripes.get(stripe).ok_or_else(|| {
            make_stripe_index_error("recover", stripe, self.stripe_count()).with_executor(core.get_label())
        })?;
        if core.wait_strategy.is_forked() {
            return Err(Error::from(ErrorKind::Forked).with_executor(core.get_label()));
        }
        if let Some(context) = get_current_worker().filter(|context| context.get_worker().id == core.workers[stripe].id)
        {
            return repair_on_current_stripe(&context, repair);
        }
        if core.is_loss_failing_checkpoints(stripe) && status.health.check_accepting().is_ok() {
            return self.recover_healthy_stripe(stripe, repair);
        }
        let run_repair = move |(): &mut ()| {
            repair_on_current_stripe(
                &get_current_worker().expect("a repair request runs on its stripe's thread"),
                repair,
            )
        };
        let (request, reply) = Reply::with_erased_task(core, stripe, run_repair);
        status.repairs.post(request);
        status.doorbell.notify(Signals::REPAIR);
        // SeqCst: pairs with the fence in `Core::change_phase`. Either the stripe receives the request before it
        // drains, or this thread sees that the executor is closed.
        fence(SeqCst);
        if core.is_closed() {
            // Dropping a request cancels its reply.
            let pending_requests = status.repairs.take_all();
            drop(pending_requests);
        }
        match reply.wait() {
            Ok(outcome) => outcome,
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                Err(Error::from(ErrorKind::Closed).with_stripe(stripe).with_executor(core.get_label()))
            }
            Err(error) => Err(error),
        }
    }

    /// For a stripe that has lost work without being poisoned.
    fn recover_healthy_stripe<T: Send + 'static>(
        &self,
        stripe: usize,
        repair: impl FnOnce(&mut S) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let core = Arc::clone(self.get_shared_core());
        let run_repair = move |state: &mut S| {
            // A concurrent caller may have repaired it meanwhile.
            if !core.is_loss_failing_checkpoints(stripe) {
                return Err(make_healthy_stripe_error(stripe).with_stripe(stripe).with_executor(core.get_label()));
            }
            let value = repair(state);
            core.clear_loss(stripe);
            Ok(value)
        };
        self.urgent().submit_timeout(At(stripe), Duration::MAX, run_repair)?.wait()?
    }
}

fn repair_on_current_stripe<S: 'static, T>(
    context: &WorkerContext,
    repair: impl FnOnce(&mut S) -> T,
) -> Result<T, Error> {
    let worker = context.get_worker();
    let health = &context.get_stripe().health;
    let stripe = context.index;
    let add_context = |error: Error| error.with_stripe(stripe).with_executor(context.core.get_label());

    let stage = health.get_stage();
    if let Some(cause) = health.get_stop_cause() {
        return Err(cause.clone());
    }
    let poisoned_state = match stage {
        HealthStage::Abandoned => return Err(add_context(ErrorKind::Closed.into())),
        HealthStage::Healthy => None,
        HealthStage::Reporting | HealthStage::Poisoned => context.stripe_locals.poisoned_state.take(),
    };
    let Some(mut state) = poisoned_state else {
        return Err(add_context(make_healthy_stripe_error(stripe)));
    };

    let outcome = catch_panic(|| {
        repair(state.downcast_mut::<PaddedState<S>>().expect("the stripe's state has the handle's type `S`"))
    });
    context.stripe_locals.poisoned_state.set(Some(state));
    let value = match outcome {
        Ok(value) => value,
        Err(panic_message) => {
            worker.counters.other_panics.increment();
            let message = format!("stripe {stripe} is still poisoned, because its repair panicked: {panic_message}");
            return Err(add_context(Error::new(ErrorKind::Panicked, message)).with_task_status(TaskStatus::Ran));
        }
    };

    // A repair from `on_panic` runs in the `Reporting` stage, before any flush could report a failed batch. That
    // failure must remain unreported, so that a later flush returns it.
    if health.get_stage() == HealthStage::Poisoned {
        worker.flush_failures.mark_all_reported();
    }
    worker.flush_failures.resolve();
    context.core.clear_loss(stripe);
    health.set_stage(HealthStage::Healthy);
    context.core.monitor_doorbell.notify(Signals::WAKE);
    Ok(value)
}

fn make_healthy_stripe_error(stripe: usize) -> Error {
    Error::new_invalid(format!("stripe {stripe} is not poisoned, so it needs no repair"))
}
