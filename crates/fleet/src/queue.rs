//! The two streams: orders by their label, and the last word on each order.

use std::time::Duration;

use aforge_core::Order;
use aforge_engine::{Refusal, SignedOrder};
use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::context::ConsumerInfoErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{Config, LastRawMessageErrorKind, RetentionPolicy};
use async_nats::jetstream::{Context, ContextBuilder};
use serde::{Deserialize, Serialize};
use strum::Display;

use crate::bus::TIMEOUT;
use crate::{Bus, FleetError};

const ORDERS: &str = "AFORGE_ORDERS";
const REPORTS: &str = "AFORGE_REPORTS";
/// A worker gives a sign of life this often, and after this much silence its order goes to another.
pub(crate) const BEAT: Duration = Duration::from_millis(500);
pub(crate) const SILENCE: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub(crate) struct Queue(Context);

#[derive(Clone, Copy, Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum MessageKind {
    Result,
    /// A worker says this and then looks for `Cancel`. A sender does the reverse, so at least one sees the other's.
    Begun,
    Cancel,
}

/// Each has its format's version.
#[derive(Serialize, Deserialize)]
#[serde(tag = "v")]
pub(crate) enum Message<T> {
    #[serde(rename = "1")]
    First(T),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub worker: String,
    pub ending: Reported,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reported {
    Ran {
        output: String,
        #[serde(rename = "complaints")]
        stderr: String,
    },
    Refused(Box<Refusal>),
    Cancelled,
    Failed(String),
}

pub(crate) fn signs_of(order: &str) -> String {
    format!("aforge.signs.{order}")
}

fn subject_of(order: &str, word: MessageKind) -> String {
    format!("aforge.reports.{order}.{word}")
}

fn consumer_of(label: &str) -> String {
    format!("workers-{label}")
}

impl Queue {
    pub(crate) fn on(bus: &Bus) -> Self {
        let _inside = bus.runtime.enter();
        Self(ContextBuilder::new().timeout(TIMEOUT).build(bus.client.clone()))
    }

    /// Makes whatever is missing. A stream that an operator has made, such as with replicas, is left as it is.
    pub(crate) async fn consumer(&self, label: &str) -> Result<PullConsumer, async_nats::Error> {
        let stream = |name: &str, subject: &str| Config {
            name: name.to_owned(),
            subjects: vec![subject.to_owned()],
            max_age: Order::TTL.unsigned_abs(),
            ..Config::default()
        };
        let reports = Config { max_messages_per_subject: 1, ..stream(REPORTS, "aforge.reports.*.*") };
        self.0.get_or_create_stream(reports).await?;
        let orders = Config { retention: RetentionPolicy::WorkQueue, ..stream(ORDERS, "aforge.orders.*") };
        let shared = pull::Config {
            durable_name: Some(consumer_of(label)),
            filter_subject: format!("aforge.orders.{label}"),
            ack_wait: SILENCE,
            ..pull::Config::default()
        };
        Ok(self.0.get_or_create_stream(orders).await?.get_or_create_consumer(&consumer_of(label), shared).await?)
    }

    pub(crate) async fn has_had_worker(&self, label: &str) -> Result<bool, async_nats::Error> {
        match self.0.get_stream_no_info(ORDERS).await?.consumer_info(consumer_of(label)).await {
            Err(error)
                if matches!(error.kind(), ConsumerInfoErrorKind::NotFound | ConsumerInfoErrorKind::StreamNotFound) =>
            {
                Ok(false)
            }
            found => Ok(found.map(|_| true)?),
        }
    }

    /// NATS drops a second copy that comes soon, and the gate any other.
    pub(crate) async fn put(&self, label: &str, order: &SignedOrder) -> Result<(), async_nats::Error> {
        let message = PublishMessage::build().payload(serde_json::to_vec(&Message::First(order))?.into());
        let sent = self.0.send_publish(format!("aforge.orders.{label}"), message.message_id(&order.ordered.id));
        Ok(sent.await?.await.map(drop)?)
    }

    pub(crate) async fn say(&self, order: &str, word: MessageKind, payload: Vec<u8>) -> Result<(), async_nats::Error> {
        Ok(self.0.publish(subject_of(order, word), payload.into()).await?.await.map(drop)?)
    }

    pub(crate) async fn last(&self, order: &str, word: MessageKind) -> Result<Option<Vec<u8>>, async_nats::Error> {
        let stream = self.0.get_stream_no_info(REPORTS).await?;
        match stream.get_last_raw_message_by_subject(&subject_of(order, word)).await {
            Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
            found => Ok(Some(found?.payload.into())),
        }
    }
}

impl Report {
    /// The start of the longer stream is left out until it fits.
    pub(crate) fn within(mut self, max_bytes: usize) -> Result<Vec<u8>, FleetError> {
        loop {
            let bytes = serde_json::to_vec(&Message::First(&self)).map_err(FleetError::bus)?;
            match &mut self.ending {
                _ if bytes.len() <= max_bytes => return Ok(bytes),
                Reported::Ran { output, stderr } if output.len() + stderr.len() > 2 => shorten_longer(output, stderr),
                Reported::Refused(refusal) => {
                    self.ending = Reported::Failed(aforge_core::start_of(&refusal.ruling.reason, 500))
                }
                _ => return Ok(bytes),
            }
        }
    }
}

fn shorten_longer(one: &mut String, other: &mut String) {
    let longer = if one.len() > other.len() { one } else { other };
    longer.drain(..longer.ceil_char_boundary(longer.len().div_ceil(4)));
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_flood_on_one_stream_takes_nothing_from_the_other() {
        let (mut output, mut stderr) = ("\0".repeat(250_000), "important-error".to_owned());
        while output.len() > 1000 {
            super::shorten_longer(&mut output, &mut stderr);
        }
        assert_eq!(stderr, "important-error");
    }
}
