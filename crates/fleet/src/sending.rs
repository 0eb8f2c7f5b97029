//! Sends a command to a worker, and waits for what becomes of it.

use std::time::{Duration, Instant};

use aforge_core::{Action, Evidence, Operation, Order, Outcome};
use aforge_engine::{Engine, ProjectContext, Refusal};
use aforge_vault::OrderClaim;
use futures_util::StreamExt;

use crate::queue::{BEAT, Message, MessageKind, Queue, Report, Reported, SILENCE, signs_of};
use crate::{Bus, FleetError};

/// How long NATS has to take an order or a cancellation.
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);

pub enum Sent {
    Done(Box<Done>),
    /// Here, or by the worker's gate.
    Refused(Refusal),
    /// Before any worker began it.
    Cancelled,
}

pub struct Done {
    pub worker: String,
    pub run: String,
    pub outcome: Outcome,
    /// The end of each stream. Both are empty if the worker's report was lost.
    pub output: String,
    pub stderr: String,
}

/// `action` and `evidence` are from [`Engine::order_for`]. `on_idle` is called once if no worker is free.
pub fn send(
    (engine, bus): (&Engine, &Bus),
    context: &ProjectContext,
    (action, evidence): (Action, Evidence),
    (is_cancelled, on_idle): (&dyn Fn() -> bool, &dyn Fn()),
) -> Result<Sent, FleetError> {
    let Operation::Order(order) = &action.operation else { return Err(FleetError::Invalid("that is no order".into())) };
    let (label, queue) = (order.label.clone(), Queue::on(bus));
    if !bus.wait(queue.has_had_worker(&label))? {
        return Err(FleetError::NoWorker(label));
    }
    let order = match engine.sign_order(context, action, &evidence)? {
        Ok(order) => order,
        Err(refusal) => return Ok(Sent::Refused(refusal)),
    };
    let id = &order.ordered.id;
    let mut signs = bus.wait(bus.client.subscribe(signs_of(id)))?;
    let size = serde_json::to_vec(&order).map_err(FleetError::bus)?.len();
    let sent = match bus.client.server_info().max_payload.checked_sub(size + 256) {
        None => Err(FleetError::Invalid("the command is longer than NATS carries; put it in a script".into())),
        Some(_) => with_retries(|| bus.wait(queue.put(&label, &order))).and_then(|()| {
            let mut hears = || bus.runtime.block_on(async { tokio::time::timeout(BEAT, signs.next()).await.is_ok() });
            Waiting { engine, bus, queue: &queue, id }.until_it_ends(&mut hears, is_cancelled, on_idle)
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
                    Some(taking) if std::mem::replace(&mut was_taken, true) => return done(taking, Default::default()),
                    Some(_) => {}
                    None if has_cancelled => return Ok(Sent::Cancelled),
                    None => (was_taken, _) = (false, on_idle.take().inspect(|tell| tell())),
                }
                heard = Instant::now();
            }
        }
        Err(FleetError::Invalid("no worker took it within a day, and none can now".into()))
    }

    fn taking(&self) -> Result<Option<OrderClaim>, FleetError> {
        with_retries(|| Ok(self.engine.vault()?.taking_of(self.id)?))
    }

    fn as_reported(&self, report: &[u8]) -> Result<Sent, FleetError> {
        let unreadable =
            |_| FleetError::Invalid("the worker's report cannot be read; use the same release on both".into());
        let Message::First(Report { worker, ending }) = serde_json::from_slice(report).map_err(unreadable)?;
        match (ending, self.taking()?) {
            (Reported::Ran { output, stderr }, Some(taking)) => done(taking, (output, stderr)),
            (Reported::Failed(cause), _) => Err(FleetError::Failed { worker, cause }),
            (_, Some(taking)) => done(taking, Default::default()),
            (Reported::Refused(refusal), None) => Ok(Sent::Refused(*refusal)),
            (Reported::Cancelled, None) => Ok(Sent::Cancelled),
            (Reported::Ran { .. }, None) => {
                Err(FleetError::Failed { worker, cause: "it reports a run that the ledger does not have".into() })
            }
        }
    }
}

fn done(
    OrderClaim { run, worker, outcome }: OrderClaim,
    (output, stderr): (String, String),
) -> Result<Sent, FleetError> {
    match outcome {
        Some(outcome) => Ok(Sent::Done(Done { worker, run, outcome, output, stderr }.into())),
        None => Err(FleetError::Lost { worker, run }),
    }
}
