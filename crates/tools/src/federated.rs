//! Calls to federated tools, prompts and resources.

use std::time::Duration;

use aforge_core::FileChanges;
use aforge_federation::{Answered, CallControl, Called, FederatedRequest};
use rmcp::model::{CallToolResult, ContentBlock, ServerResult};
use serde_json::{Value, json};

use crate::json::{INJECTION_WARNING, merged};
use crate::{Caller, JudgedRun, Tool, ToolAnswer, ToolError, ToolReply, Tools};

/// How long a call waits for the federated servers to list their tools.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(30);

impl Tools {
    /// Says whether a federated server offers a tool of this name.
    pub fn is_federated(&self, name: &str) -> bool {
        Tool::named(name).is_none() && self.federation.has_tool(name)
    }

    /// Says the same, after connecting if need be. Most plans and scripts call no federated tool, so nothing is
    /// connected until one does.
    pub(crate) async fn discovers(&self, name: &str) -> bool {
        if Tool::named(name).is_some() {
            return false;
        }
        self.connect();
        if !self.federation.has_tool(name) {
            self.federation.discover(DISCOVERY_TIMEOUT).await;
        }
        self.federation.has_tool(name)
    }

    /// Asks a federated server for a tool's result, a prompt or a resource, and returns that in MCP's own types.
    pub async fn call_federated(&self, caller: &Caller, request: FederatedRequest) -> Result<Called, ToolError> {
        caller.needs(
            caller.identity.is_some(),
            "a federated server acts with the user's own rights, which takes a key",
        )?;
        let control = CallControl { plan: caller.plan.clone(), ..caller.control.clone() };
        let mut called = self.federation.call(request, caller.principal(), control).await?;
        if let Called::Answered(answered) = &mut called
            && !answered.injection_signs.is_empty()
        {
            answered.notices.push(format!("aforge: {INJECTION_WARNING}"));
        }
        Ok(called)
    }

    /// Calls a federated tool for a caller that does not speak MCP.
    pub async fn call_federated_tool(
        &self,
        caller: &Caller,
        name: &str,
        arguments: Value,
    ) -> Result<ToolReply, ToolError> {
        let answered =
            match self.call_federated(caller, FederatedRequest::Tool { name: name.to_owned(), arguments }).await? {
                Called::Refused(refusal) => return Ok(ToolReply::Refused(refusal)),
                Called::Answered(answered) => *answered,
            };
        let run = JudgedRun::new(&answered.run, &answered.ruling, answered.changes);
        let injection_signs = answered.injection_signs.clone();
        let result = tool_result(answered);
        let is_error = result.is_error == Some(true);
        let fields = merged(json!(result), json!({"changes": run.changes, "injection": null}));
        Ok(ToolAnswer { run: Some(run), is_error, injection_signs, ..ToolAnswer::unjudged(fields) }.into())
    }
}

/// Returns the server's result as it came, and after it whatever aforge has to say.
pub fn tool_result(answered: Answered) -> CallToolResult {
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
