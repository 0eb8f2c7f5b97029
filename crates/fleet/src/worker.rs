//! Takes orders, and has each pass the one path here.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use aforge_core::{Ordered, RuleId, STACK_BYTES};
use aforge_engine::{Completed, Engine, EngineError, Reply, Request, RunOptions, SignedOrder};
use aforge_sandbox::Streams;
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::{self, AckKind};
use futures_util::StreamExt;

use crate::queue::{BEAT, Message, MessageKind, Queue, Report, Reported, signs_of};
use crate::sending::with_retries;
use crate::{Bus, FleetError};

const RETRY: Duration = Duration::from_secs(1);

pub struct Worker<'a> {
    pub engine: &'a Engine,
    pub folder: PathBuf,
    pub labels: Vec<String>,
    /// How many orders it carries out at once.
    pub places: u8,
    /// Hears a word and a sentence.
    pub tell: &'a (dyn Fn(&str, &str) + Sync),
}

struct WorkerLoop<'a> {
    worker: &'a Worker<'a>,
    name: &'a str,
    bus: Bus,
    queue: Queue,
    /// After one signal it takes nothing more, and after two it stops what is running.
    signals: Arc<AtomicU32>,
}

enum Next {
    Report(Reported),
    /// The order has been taken before, and whoever sent it can read how that went in the ledger.
    Nothing,
    TryLater(String),
}

impl Worker<'_> {
    /// Until SIGINT or SIGTERM.
    pub fn work(&self) -> Result<(), FleetError> {
        let name = &self.engine.membership().ok_or(EngineError::NoTeam)?.name;
        let (bus, signals) = (Bus::open(self.engine, true)?, Arc::new(AtomicU32::new(0)));
        let counted = signals.clone();
        bus.on_signal(move || _ = counted.fetch_add(1, Ordering::Relaxed))?;
        let worker_loop = WorkerLoop { worker: self, name, queue: Queue::on(&bus), bus, signals };
        let Some(consumers) = worker_loop.consumers() else { return Ok(()) };
        (self.tell)(
            "working",
            &format!("as {name} in {}, on orders for {}", self.folder.display(), self.labels.join(", ")),
        );
        std::thread::scope(|scope| {
            (0..self.places).try_for_each(|_| {
                let place = std::thread::Builder::new().stack_size(STACK_BYTES);
                place
                    .spawn_scoped(scope, || worker_loop.take_orders(consumers.clone()))
                    .map(drop)
                    .map_err(FleetError::bus)
            })
        })
    }
}

impl WorkerLoop<'_> {
    fn is_closing(&self) -> bool {
        self.signals.load(Ordering::Relaxed) > 0
    }

    /// One for each label, as soon as NATS answers.
    fn consumers(&self) -> Option<Vec<PullConsumer>> {
        let mut has_told = false;
        while !self.is_closing() {
            match self.worker.labels.iter().map(|label| self.bus.wait(self.queue.consumer(label))).collect() {
                Ok(consumers) => return Some(consumers),
                Err(error) if !std::mem::replace(&mut has_told, true) => {
                    (self.worker.tell)("waiting", &error.to_string())
                }
                Err(_) => std::thread::sleep(RETRY),
            }
        }
        None
    }

    fn take_orders(&self, mut consumers: Vec<PullConsumer>) {
        for turn in (0..consumers.len()).cycle().take_while(|_| !self.is_closing()) {
            let Some((consumer, label)) = consumers.get(turn).zip(self.worker.labels.get(turn)) else { return };
            let fetching =
                async { consumer.batch().max_messages(1).expires(BEAT).messages().await?.next().await.transpose() };
            match self.bus.wait::<_, async_nats::Error>(fetching) {
                Ok(message) => message.into_iter().for_each(|message| self.deal_with(&message, label)),
                // NATS may have come back with nothing stored.
                Err(_) => consumers = self.consumers().unwrap_or(consumers),
            }
        }
    }

    /// If a reply is lost the order comes again, and the gate knows it.
    fn deal_with(&self, message: &jetstream::Message, label: &str) {
        let reply = match serde_json::from_slice(&message.payload) {
            Ok(Message::First(order @ SignedOrder { .. })) if is_well_formed(&order.ordered, label) => {
                self.see_through(message, order)
            }
            _ => {
                (self.worker.tell)("dropped", "a message that is no order of this release's");
                AckKind::Term
            }
        };
        let _ = self.bus.wait(message.ack_with(reply));
    }

    fn see_through(&self, message: &jetstream::Message, order: SignedOrder) -> AckKind {
        let (id, cancellation) = (order.ordered.id.clone(), Arc::new(AtomicBool::new(false)));
        let beating = self.bus.runtime.spawn(self.beat(message.clone(), id.clone(), cancellation.clone()));
        let begun = self.bus.wait(self.queue.say(&id, MessageKind::Begun, Vec::new()));
        let next = match begun.and_then(|()| self.bus.wait(self.queue.last(&id, MessageKind::Cancel))) {
            Ok(None) => self
                .carry_out(order, &cancellation)
                .unwrap_or_else(|error| Next::Report(Reported::Failed(error.to_string()))),
            Ok(Some(_)) => Next::Report(Reported::Cancelled),
            Err(error) => Next::TryLater(error.to_string()),
        };
        let reply = match next {
            Next::Report(ending) => self.report(&id, ending).map_or(AckKind::Nak(Some(RETRY)), |()| AckKind::Ack),
            Next::Nothing => AckKind::Ack,
            Next::TryLater(cause) => {
                (self.worker.tell)("put back", &format!("order {id}: {cause}"));
                AckKind::Nak(Some(RETRY))
            }
        };
        beating.abort();
        reply
    }

    fn beat(
        &self,
        message: jetstream::Message,
        id: String,
        cancellation: Arc<AtomicBool>,
    ) -> impl Future<Output = ()> + use<> {
        let (client, queue, signals) = (self.bus.client.clone(), self.queue.clone(), self.signals.clone());
        async move {
            loop {
                tokio::time::sleep(BEAT).await;
                let _ = tokio::join!(message.ack_with(AckKind::Progress), client.publish(signs_of(&id), "".into()));
                if signals.load(Ordering::Relaxed) > 1
                    || matches!(queue.last(&id, MessageKind::Cancel).await, Ok(Some(_)))
                {
                    cancellation.store(true, Ordering::Relaxed);
                }
            }
        }
    }

    fn carry_out(
        &self,
        SignedOrder { ordered, grant }: SignedOrder,
        cancellation: &Arc<AtomicBool>,
    ) -> Result<Next, FleetError> {
        let (Worker { engine, tell, .. }, id) = (self.worker, ordered.id.clone());
        let context = engine.context(&self.worker.folder)?;
        let timeout = ordered.order().and_then(|order| order.timeout_ms).map(Duration::from_millis);
        let is_granted = engine.is_granted(&context, &ordered.action, &grant);
        let Some(request) = Request::of_order(ordered, &context).filter(|_| is_granted) else {
            tell("dropped", &format!("order {id}, which the team's judge did not sign"));
            return Ok(Next::Report(Reported::Failed(
                "its team's judge did not sign the order; `aforge join` that team first".into(),
            )));
        };
        let options = RunOptions {
            streams: Streams::Captured,
            timeout,
            cancellation: Some(cancellation),
            ..RunOptions::default()
        };
        let Completed { run, mut report, .. } = match engine.execute(&context, request, &options)? {
            Reply::Completed(completed) => *completed,
            Reply::Refused(refusal) if refusal.ruling.has(&RuleId::GateOrderTaken) => return Ok(Next::Nothing),
            Reply::Refused(refusal) if refusal.ruling.has(&RuleId::JudgeUnreachable) => {
                return Ok(Next::TryLater(refusal.ruling.reason));
            }
            Reply::Refused(refusal) => {
                let reason = aforge_core::mask_secrets(&refusal.ruling.reason);
                tell(refusal.ruling.decision.word(), &format!("order {id}: {reason}"));
                return Ok(Next::Report(Reported::Refused(refusal.into())));
            }
        };
        tell("ran", &format!("order {id} as run {run}, with exit status {}", report.outcome.exit));
        if let Some(job) = report.job.take() {
            let engine = (*engine).clone();
            let supervise = move || engine.supervise_job(&context, &run, job, Streams::Captured);
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn(supervise).map_err(FleetError::bus)?;
        }
        Ok(Next::Report(Reported::Ran {
            output: report.captured.stdout.clone(),
            stderr: report.captured.stderr.clone(),
        }))
    }

    fn report(&self, id: &str, ending: Reported) -> Result<(), FleetError> {
        let report =
            Report { worker: self.name.to_owned(), ending }.within(self.bus.client.server_info().max_payload)?;
        with_retries(|| self.bus.wait(self.queue.say(id, MessageKind::Result, report.clone())))?;
        self.bus.wait(self.bus.client.publish(signs_of(id), "".into()))
    }
}

/// Its id goes into a subject.
fn is_well_formed(ordered: &Ordered, label: &str) -> bool {
    let is_id = (1..=32).contains(&ordered.id.len()) && ordered.id.chars().all(|c| c.is_ascii_hexdigit());
    is_id && ordered.order().is_some_and(|order| order.label == label)
}
