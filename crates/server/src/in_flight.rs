//! MCP requests under way over HTTP. Before 2026 a client cancels one with a message of its own, which the SDK drops
//! where there are no sessions.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use rmcp::model::RequestId;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use aforge_tools::Caller;

const CANCELLED: &str = "notifications/cancelled";
const MAX_CANCELLATION_LEN: usize = 4096;

#[derive(Default)]
pub(crate) struct InFlightRequests(Mutex<Vec<Weak<Request>>>);

pub(crate) struct Request {
    identity: Option<String>,
    id: RequestId,
    cancellation: CancellationToken,
}

impl InFlightRequests {
    /// It is under way until the result is dropped.
    #[must_use]
    pub(crate) fn note(&self, caller: &Caller, id: RequestId) -> Arc<Request> {
        let request = Arc::new(Request {
            identity: caller.identity.clone(),
            id,
            cancellation: caller.control.cancellation.clone(),
        });
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&request));
        request
    }

    /// Two clients with one key can use the same id, and then neither's request is cancelled.
    pub(crate) fn cancel_if_asked(&self, caller: &Caller, body: &[u8]) -> Option<()> {
        let text =
            str::from_utf8(body).ok().filter(|text| text.len() < MAX_CANCELLATION_LEN && text.contains(CANCELLED))?;
        let message = serde_json::from_str::<Value>(text)
            .ok()
            .filter(|message| message.get("method").is_some_and(|method| method == CANCELLED))?;
        let id: RequestId = serde_json::from_value(message.pointer("/params/requestId")?.clone()).ok()?;
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut named = all
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|request| request.id == id && caller.identity.is_some() && request.identity == caller.identity);
        named.next().filter(|_| named.next().is_none()).map(|request| request.cancellation.cancel())
    }
}
