//! Calls to federated tools, prompts and resources, and what each adds to its caller's conduct.

use aforge_core::FileChanges;
use aforge_federation::{Answered, Asker, Called, FederationError, Request};
use rmcp::model::{CallToolResult, ContentBlock, ServerResult};
use serde_json::{Value, json};

use crate::callers::Caller;
use crate::conduct::INJECTION_WARNING;
use crate::{ApiError, Server, reply};

pub(crate) enum Bridged {
    /// The ruling, and any ticket.
    Refused(Value),
    Answered(Box<Answered>),
}

impl From<FederationError> for ApiError {
    fn from(error: FederationError) -> Self {
        match error {
            FederationError::NotFound(why) => Self::NotFound(why),
            FederationError::Down { .. } | FederationError::Refused(_) => Self::Unavailable(error.to_string()),
            FederationError::Engine(error) => error.into(),
            FederationError::Lost(_) => Self::Internal(error.to_string()),
        }
    }
}

impl Server {
    pub(crate) fn asker(&self, caller: &Caller) -> Result<Asker, ApiError> {
        let hops = caller.inherited.as_ref().map_or(0, |authority| authority.hops);
        Ok(Asker { actor: caller.actor(), session: caller.session.clone(), evidence: self.evidence_of(caller)?, hops })
    }

    pub(crate) async fn bridge(&self, caller: &Caller, request: Request) -> Result<Bridged, ApiError> {
        caller.needs(
            caller.identity.is_some(),
            "a federated server acts with the user's own rights, which takes a key",
        )?;
        let mut answered = match self.federation.call(request, self.asker(caller)?, caller.control.clone()).await? {
            Called::Refused(refusal) => {
                self.note_ruling(caller, &refusal.ruling)?;
                return Ok(Bridged::Refused(reply::refused(&refusal)));
            }
            Called::Answered(answered) => answered,
        };
        self.note_ruling(caller, &answered.ruling)?;
        self.note_reading(caller, &answered.organ, &answered.gives)?;
        if !answered.injection_signs.is_empty() {
            self.note_injection(caller, &format!("a result from {}", answered.organ))?;
            answered.notices.push(format!("aforge: {INJECTION_WARNING}"));
        }
        Ok(Bridged::Answered(answered))
    }

    /// For callers that do not speak MCP.
    pub(crate) async fn bridged_tool(&self, caller: &Caller, name: &str, arguments: Value) -> Result<Value, ApiError> {
        let answered = match self.bridge(caller, Request::Tool { name: name.to_owned(), arguments }).await? {
            Bridged::Refused(refusal) => return Ok(refusal),
            Bridged::Answered(answered) => answered,
        };
        let own = json!({"changes": answered.changes, "injection": injection(&answered)});
        let own = reply::merged(reply::passed(&answered.run, &answered.ruling), own);
        let result = tool_result(*answered);
        let failed = if result.is_error == Some(true) { json!({"status": "failed"}) } else { Value::Null };
        Ok(reply::merged(reply::merged(json!(result), own), failed))
    }
}

fn injection(answered: &Answered) -> Option<Value> {
    (!answered.injection_signs.is_empty()).then(|| json!({"flagged": true, "signs": answered.injection_signs}))
}

/// The server's result as it came, and after it whatever aforge has to say.
pub(crate) fn tool_result(answered: Answered) -> CallToolResult {
    let mut result = match answered.reply {
        Ok(ServerResult::CallToolResult(result)) => result,
        other => CallToolResult::error(vec![ContentBlock::text(other.err().unwrap_or_default())]),
    };
    // A server of the older protocol leaves this out.
    result.result_type = CallToolResult::success(Vec::new()).result_type;
    result.content.extend(answered.notices.into_iter().map(ContentBlock::text));
    if answered.changes != FileChanges::default() {
        let undoable = json!({"run_id": answered.run, "changes": answered.changes});
        result.meta.get_or_insert_default().insert("aforge".to_owned(), undoable);
    }
    result
}
