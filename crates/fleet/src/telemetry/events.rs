//! Verdicts, holds and halts on NATS, under upstream's subjects.

use aforge_core::{Decision, Event, LayerStatus, Receipt, start_of};
use aforge_engine::{Engine, Line};
use aforge_vault::{Vault, VaultError};
use async_nats::connection::State;
use serde_json::{Value, json};

use super::{Sink, Unsent, UnsentKind};
use crate::{Bus, FleetError};

const MAX_TEXT_LEN: usize = 500;
/// NATS acknowledges no plain message, and sends an error for one that is not permitted.
const TIME_FOR_A_COMPLAINT: std::time::Duration = std::time::Duration::from_millis(100);

pub(super) struct Events(Bus);

impl Events {
    pub(super) fn named(engine: &Engine) -> Result<Option<Self>, FleetError> {
        Bus::address(engine).map(|_| Bus::open(engine, true).map(Self)).transpose()
    }
}

impl Sink for Events {
    fn name(&self) -> &'static str {
        "nats"
    }

    /// Each server may name another node of one cluster.
    fn address(&self) -> &str {
        ""
    }

    fn items(&self, _: &Vault, receipt: &Receipt) -> Result<Vec<Value>, VaultError> {
        let (line, mut events) = (Line::of(receipt), Vec::new());
        let mut add = |subject: &str, event: &str, mut fields: Value| {
            let common = [
                ("event", json!(event)),
                ("timestamp", json!(receipt.time)),
                ("source", json!("aforge")),
                ("receipt", json!(receipt.id)),
            ];
            fields
                .as_object_mut()
                .into_iter()
                .for_each(|it| it.extend(common.clone().map(|(name, value)| (name.into(), value))));
            events.push(json!([subject, fields]));
        };
        let alert = |kind: &str, severity: &str, message: &str| json!({"alert_type": kind, "severity": severity, "message": start_of(message, MAX_TEXT_LEN), "ticket": receipt.event.ticket()});
        if let Some(request) = receipt.event.request().filter(|_| !matches!(receipt.event, Event::Trial { .. })) {
            let (ruling, stage) = (&request.ruling, if line.event == "ran" { "777_FORGE" } else { "666_JUDGE" });
            let fields = json!({"session_id": request.session, "verdict": ruling.verdict, "stage": stage, "evidence_count": ruling.effects.len()});
            add("arifOS.verdicts", "VERDICT_ISSUED", fields);
        }
        match &receipt.event {
            Event::Refusal { request, gate, ticket } => {
                let ruling = &request.ruling;
                let laws: Vec<_> = ruling
                    .floors
                    .iter()
                    .filter(|it| it.status == aforge_core::FloorStatus::Fail)
                    .map(|it| &it.floor)
                    .collect();
                for layer in
                    gate.iter().filter(|result| result.status == LayerStatus::Fail).map(|result| result.layer as u8 + 1)
                {
                    let fields = json!({
                        "gate": layer, "verdict": ruling.verdict, "session_id": request.session, "tool_name": request.tool,
                        "reasons": [start_of(&line.reason, MAX_TEXT_LEN)], "violated_laws": laws, "ticket": ticket,
                    });
                    add(&format!("arifos.governance.gate.{layer}.hold"), "GATE_VERDICT", fields);
                }
                if ruling.decision == Decision::Hold && ticket.is_some() {
                    add("arifOS.alerts", "ALERT", alert("888_HOLD", "warn", &line.reason));
                }
            }
            Event::Halt { by } => {
                add("arifOS.alerts", "ALERT", alert("F13_HALT", "critical", &format!("halted by {by}")))
            }
            Event::Resume { .. } | Event::Approve { .. } | Event::Deny { .. } | Event::Revoke { .. } => {
                let message = format!("{} {} by {}", line.text, line.event, line.actor);
                add("arifOS.alerts", "ALERT", alert(&line.event.to_uppercase(), "info", message.trim_start()));
            }
            _ => {}
        }
        Ok(events)
    }

    fn send(&self, events: &[Value]) -> Result<(), Unsent> {
        let client = &self.0.client;
        // What the client takes while it is cut off comes later, beside the copy from the next try.
        if client.connection_state() != State::Connected {
            let cause = self.0.take_complaint().unwrap_or("it is not connected".to_owned());
            return Err(Unsent { cause, kind: UnsentKind::Passing(None) });
        }
        self.0.take_complaint();
        let publishing = async {
            for (subject, fields) in events.iter().filter_map(|event| event.get(0)?.as_str().zip(event.get(1))) {
                client.publish(subject.to_owned(), fields.to_string().into()).await?;
            }
            Ok::<_, async_nats::Error>(client.flush().await?)
        };
        self.0.wait(publishing).map_err(|error| Unsent { cause: error.to_string(), kind: UnsentKind::Unknown })?;
        std::thread::sleep(TIME_FOR_A_COMPLAINT);
        self.0.take_complaint().map_or(Ok(()), |cause| Err(Unsent { cause, kind: UnsentKind::Refused }))
    }
}
