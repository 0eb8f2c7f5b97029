//! Upstream's table `arifosmcp_tool_calls`, through PostgREST as Supabase serves it. No command is sent, only its digest.

use aforge_core::Receipt;
use aforge_engine::Engine;
use aforge_vault::{Vault, VaultError};
use serde_json::{Value, json};

use super::{Endpoint, Finished, Sink};
use crate::FleetError;

const URL: &str = "AFORGE_SUPABASE_URL";

pub(super) struct Mirror(Endpoint);

impl Mirror {
    pub(super) fn named(engine: &Engine) -> Result<Option<Self>, FleetError> {
        let Some(url) = engine.variable(URL, &["SUPABASE_URL"]) else { return Ok(None) };
        let key = engine.variable("AFORGE_SUPABASE_KEY", &["SUPABASE_SERVICE_ROLE_KEY", "SUPABASE_KEY"]);
        let key = key.ok_or(FleetError::Invalid(format!("{URL} is set, so set AFORGE_SUPABASE_KEY too")))?;
        let headers =
            [("authorization", format!("Bearer {key}")), ("apikey", key), ("prefer", "return=minimal".into())];
        let headers = headers.map(|(name, value)| (name.to_owned(), value)).into();
        Ok(Some(Self(Endpoint::new(URL, &url, "/rest/v1/arifosmcp_tool_calls", headers)?)))
    }
}

impl Sink for Mirror {
    fn name(&self) -> &'static str {
        "supabase"
    }

    fn address(&self) -> &str {
        &self.0.url
    }

    fn items(&self, vault: &Vault, receipt: &Receipt) -> Result<Vec<Value>, VaultError> {
        let row = |call: Finished| {
            json!({
                "tool_name": call.tool(),
                "agent_id": call.request.actor.name,
                "input_hash": call.request.action,
                "result_code": call.request.ruling.verdict,
                "duration_ms": call.outcome.as_ref().map_or(0, |outcome| i32::try_from(outcome.milliseconds).unwrap_or(i32::MAX)),
                "epoch": call.began,
            })
        };
        Ok(Finished::with(vault, receipt)?.map(row).into_iter().collect())
    }

    fn send(&self, items: &[Value]) -> Result<(), String> {
        self.0.post(&items.into())
    }
}
