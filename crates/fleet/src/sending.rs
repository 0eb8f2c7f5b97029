//! Sends a command to a worker, and waits for what becomes of it.

use std::time::{Duration, Instant};

use aforge_core::{Operation, Order, Outcome, Ruling};
use aforge_engine::{Engine, OrderAdmission, ProjectContext, Refusal, Request};
use aforge_vault::OrderClaim;
use futures_util::StreamExt;

use crate::queue::{BEAT, Message, MessageKind, Queue, Report, Reported, SILENCE, signs_of};
use crate::{Bus, FleetError};

/// How long NATS has to take an order or a cancellation.
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);

/// What became of an order.
pub enum Sent {
    /// A worker ran it.
    Done(Box<Done>),
    /// The gate here, or the worker's, refused it.
    Refused(Refusal),
    /// It was cancelled before any worker began it.
    Cancelled,
}

/// A run on a worker, as the ledger and the worker's report have it.
pub struct Done {
    pub worker: String,
    pub run: String,
    pub ruling: Ruling,
    pub outcome: Outcome,
    /// The end of each stream. Both are empty if the worker's report was lost.
    pub stdout: String,
    pub stderr: String,
    /// The signs that the output holds orders for a model.
    pub injection_signs: Vec<&'static str>,
}

/// How a sender follows its order.
pub struct SendControl<'a> {
    /// Says whether the sender has given up.
    pub is_cancelled: &'a dyn Fn() -> bool,
    /// Is called once if no worker is free.
    pub on_idle: &'a dyn Fn(),
}

/// Sends an order from [`Engine::order_for`], and waits for what becomes of it.
pub fn send(
    engine: &Engine,
    bus: &Bus,
    context: &ProjectContext,
    request: &Request,
    control: SendControl<'_>,
) -> Result<Sent, FleetError> {
    let SendControl { is_cancelled, on_idle } = control;
    let Operation::Order(order) = &request.action().operation else {
        return Err(FleetError::Invalid("that is no order".into()));
    };
    let label = order.label.clone();
    let queue = Queue::on(bus);
    if !bus.wait(queue.has_had_worker(&label))? {
        return Err(FleetError::NoWorker(label));
    }
    let order = match engine.sign_order(context, request)? {
        OrderAdmission::Signed(order) => *order,
        OrderAdmission::Refused(refusal) => return Ok(Sent::Refused(refusal)),
    };
    let id = &order.ordered.id;
    let mut signs = bus.wait(bus.client.subscribe(signs_of(id)))?;
    let size = serde_json::to_vec(&order).map_err(FleetError::bus)?.len();
    let sent = match bus.client.server_info().max_payload.checked_sub(size + 256) {
        None => Err(FleetError::Invalid("the command is longer than NATS carries; put it in a script".into())),
        Some(_) => with_retries(|| bus.wait(queue.put(&label, &order))).and_then(|()| {
            let mut hears = || bus.runtime.block_on(async { tokio::time::timeout(BEAT, signs.next()).await.is_ok() });
            Waiting { engine, context, request, bus, queue: &queue, id }.until_it_ends(
                &mut hears,
                is_cancelled,
                on_idle,
            )
        }),
    };
    if sent.is_err() {
        // Nobody is left to wait for it, so it must not run later.
        let _ = bus.wait(queue.say(id, MessageKind::Cancel, Vec::new()));
    }
    // Ending a subscription takes the runtime.
    let _inside = bus.runtime.enter();
    drop(signs);
    sent
}

pub(crate) fn with_retries<T>(attempt: impl Fn() -> Result<T, FleetError>) -> Result<T, FleetError> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(_) if started.elapsed() < RESTART_TIMEOUT => std::thread::sleep(BEAT),
            result => return result,
        }
    }
}

struct Waiting<'a> {
    engine: &'a Engine,
    context: &'a ProjectContext,
    request: &'a Request,
    bus: &'a Bus,
    queue: &'a Queue,
    id: &'a str,
}

impl Waiting<'_> {
    fn until_it_ends(
        &self,
        hears_a_sign: &mut dyn FnMut() -> bool,
        is_cancelled: &dyn Fn() -> bool,
        on_idle: &dyn Fn(),
    ) -> Result<Sent, FleetError> {
        let (started, mut heard, mut on_idle, mut has_cancelled) =
            (Instant::now(), Instant::now(), Some(on_idle), false);
        // What was seen of it before the last silence.
        let mut was_taken = false;
        while started.elapsed() < Order::TTL.unsigned_abs() || was_taken {
            if hears_a_sign() {
                (heard, on_idle, was_taken) = (Instant::now(), None, true);
            }
            match self.bus.wait(self.queue.last(self.id, MessageKind::Result)) {
                Ok(Some(report)) => return self.as_reported(&report),
                Ok(None) => {}
                // While NATS is down, silence says nothing of the worker.
                Err(_) => heard = Instant::now(),
            }
            if (is_cancelled() || self.engine.is_halted_alone()) && !std::mem::replace(&mut has_cancelled, true) {
                with_retries(|| self.bus.wait(self.queue.say(self.id, MessageKind::Cancel, Vec::new())))?;
                if with_retries(|| self.bus.wait(self.queue.last(self.id, MessageKind::Begun)))?.is_none() {
                    return Ok(Sent::Cancelled);
                }
            }
            if heard.elapsed() > SILENCE {
                match self.taking()? {
                    Some(taking) if std::mem::replace(&mut was_taken, true) => {
                        return self.done(taking, String::new(), String::new());
                    }
                    Some(_) => {}
                    None if has_cancelled => return Ok(Sent::Cancelled),
                    None => (was_taken, _) = (false, on_idle.take().inspect(|tell| tell())),
                }
                heard = Instant::now();
            }
        }
        Err(FleetError::Invalid("no worker took it within a day, and none can now".into()))
    }

    fn done(&self, claim: OrderClaim, stdout: String, stderr: String) -> Result<Sent, FleetError> {
        let OrderClaim { run, worker, ruling, outcome } = claim;
        let Some(outcome) = outcome else {
            return Err(FleetError::Lost { worker, run });
        };
        let printed = format!("{stdout}\n\n{stderr}");
        let injection_signs = self.engine.note_worker_output(self.context, self.request, &worker, &ruling, &printed)?;
        Ok(Sent::Done(Done { worker, run, ruling, outcome, stdout, stderr, injection_signs }.into()))
    }

    fn taking(&self) -> Result<Option<OrderClaim>, FleetError> {
        with_retries(|| Ok(self.engine.vault()?.taking_of(self.id)?))
    }

    fn as_reported(&self, report: &[u8]) -> Result<Sent, FleetError> {
        let unreadable =
            |_| FleetError::Invalid("the worker's report cannot be read; use the same release on both".into());
        let Message::First(Report { worker, ending }) = serde_json::from_slice(report).map_err(unreadable)?;
        match (ending, self.taking()?) {
            (Reported::Ran { output, stderr }, Some(taking)) => self.done(taking, output, stderr),
            (Reported::Failed(cause), _) => Err(FleetError::Failed { worker, cause }),
            (_, Some(taking)) => self.done(taking, String::new(), String::new()),
            (Reported::Refused(refusal), None) => {
                self.engine.note_worker_refusal(self.request, &refusal)?;
                Ok(Sent::Refused(*refusal))
            }
            (Reported::Cancelled, None) => Ok(Sent::Cancelled),
            (Reported::Ran { .. }, None) => {
                Err(FleetError::Failed { worker, cause: "it reports a run that the ledger does not have".into() })
            }
        }
    }
}
