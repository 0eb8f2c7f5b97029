//! `arif_route`: which federated tool fits a request, and a call of one by its organ's name.

use aforge_core::Verdict;
use aforge_federation::{Route, rank};
use aforge_tools::{Caller, ToolReply};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{ApiError, Server, reply};

const DEFAULT_LIMIT: u8 = 3;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct RouteArguments {
    /// What you want done, in words.
    #[serde(alias = "task", alias = "query", alias = "action", alias = "prompt", alias = "goal")]
    intent: Option<String>,
    /// Look only among this server's tools.
    #[serde(alias = "target_agent", alias = "agent", alias = "target")]
    organ: Option<String>,
    /// With `organ`, call this tool of its with `arguments`.
    #[serde(alias = "tool_name")]
    organ_tool: Option<String>,
    arguments: Option<Map<String, Value>>,
    /// How many tools to give; 3 unless given.
    result_limit: Option<u8>,
    mode: Option<Mode>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    #[serde(alias = "bridge", alias = "relay")]
    Route,
    /// Also plan with the tools, and have the plan judged. Nothing is run.
    Conduct,
    #[serde(alias = "list", alias = "discover", alias = "handshake")]
    Status,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub(crate) async fn route(server: &Server, caller: &Caller, arguments: RouteArguments) -> Result<Value, ApiError> {
    let organ = arguments
        .organ
        .filter(|organ| !organ.is_empty())
        .map(|organ| server.tools.federation.organ_named(&organ))
        .transpose()?;
    let mode = arguments.mode.unwrap_or_default();
    match (mode, &organ, arguments.organ_tool) {
        (Mode::Other, ..) => Ok(reply::unavailable("arif_route has the modes route, conduct and status")),
        (Mode::Status, ..) => Ok(json!({"result": server.probe(caller).await})),
        (Mode::Route | Mode::Conduct, Some(organ), Some(tool)) => {
            let name = if tool.starts_with(&format!("{organ}__")) { tool } else { format!("{organ}__{tool}") };
            let result =
                server.tools.call_federated_tool(caller, &name, arguments.arguments.unwrap_or_default().into()).await?;
            match &result {
                ToolReply::Answered(answer) => {
                    Ok(json!({"verdict": answer.run.as_ref().map(|run| run.verdict), "result": result.to_json()}))
                }
                ToolReply::Refused(_) | ToolReply::Unavailable(_) => Ok(result.to_json()),
            }
        }
        (Mode::Route | Mode::Conduct, ..) => {
            let intent = arguments
                .intent
                .filter(|intent| !intent.trim().is_empty())
                .ok_or_else(|| ApiError::missing("intent"))?;
            let limit = arguments.result_limit.unwrap_or(DEFAULT_LIMIT).max(1);
            let routed = routed(&server.routes(&intent, organ.as_deref(), limit.into()).await?);
            if mode == Mode::Route {
                return Ok(routed);
            }
            server.blocking(caller.clone(), move |call| super::conductor::conduct(call, &intent, &routed)).await
        }
    }
}

fn routed(routes: &[Route]) -> Value {
    let Some(best) = routes.first() else {
        let why = "no federated tool fits this request; say it in other words, or list the tools";
        let nowhere = json!({"organ": null, "organ_tool": null, "tool": null, "candidates": []});
        return json!({"verdict": Verdict::Sabar, "effective_verdict": Verdict::Sabar, "reason_code": "NO_ROUTE", "reasons": [why], "result": nowhere});
    };
    json!({"reasons": [best.reason], "result": {
        "organ": best.organ,
        "organ_tool": best.organ_tool,
        "tool": best.tool,
        "tool_prefix": format!("{}__", best.organ),
        "routing_rule": best.reason,
        "candidates": routes,
    }})
}

impl Server {
    pub(crate) async fn routes(&self, intent: &str, organ: Option<&str>, limit: usize) -> Result<Vec<Route>, ApiError> {
        let (offers, intent, organ) =
            (self.tools.federation.known_offers().await, intent.to_owned(), organ.map(str::to_owned));
        Ok(tokio::task::spawn_blocking(move || rank(&offers, &intent, organ.as_deref(), limit)).await?)
    }

    /// What went wrong, and where a server may write, is not for every user of the machine.
    pub(crate) async fn probe(&self, caller: &Caller) -> Value {
        let mut probe = self.tools.federation.probe().await;
        if caller.needs_to_look().is_err() {
            probe.organs.values_mut().for_each(|organ| (organ.error, organ.writes) = Default::default());
        }
        reply::merged(json!(probe), json!({"timestamp": jiff::Timestamp::now()}))
    }
}
