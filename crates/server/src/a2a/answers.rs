//! `888 approve ID` and `888 deny ID` as A2A messages, from a caller that may answer tickets.

use std::sync::Arc;

use a2a::{A2AError, Message, Part, Role};
use aforge_integrations::{acknowledgement, typed_answer};
use aforge_tools::Caller;
use serde_json::{Value, json};

use crate::Server;

/// `None` if the message is not an answer.
pub(super) async fn take(server: &Arc<Server>, caller: &Caller, message: &Message) -> Result<Option<Value>, A2AError> {
    let Some((answer, ticket)) = message.parts.first().and_then(Part::as_text).and_then(typed_answer) else {
        return Ok(None);
    };
    let is_handed_on = message.metadata.as_ref().is_some_and(|metadata| metadata.contains_key("aforge"));
    let answered = server.blocking(caller.clone(), move |call| {
        let right = "answering a ticket takes OPERATOR_API_TOKEN or the SOVEREIGN band, and cannot be delegated";
        call.caller.needs(call.caller.oversees() && !is_handed_on, right)?;
        let (approver, name) = call.caller.approver("over A2A");
        Ok(call.tools.engine.answer_as(&ticket, answer, (&approver, name))?)
    });
    let ticket = answered.await.map_err(|fault| A2AError::invalid_request(fault.to_string()))?;
    let reply = Message::new(Role::Agent, vec![Part::text(acknowledgement(&ticket))]);
    Ok(Some(json!({"message": Message { context_id: message.context_id.clone(), ..reply }})))
}
