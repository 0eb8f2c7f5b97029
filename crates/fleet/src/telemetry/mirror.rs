//! Upstream's table `arifosmcp_tool_calls`, through PostgREST as Supabase serves it. No command is sent, only its digest.

use std::cell::RefCell;
use std::collections::BTreeSet;

use aforge_core::Receipt;
use aforge_engine::Engine;
use aforge_vault::{Vault, VaultError};
use serde_json::{Value, json};

use super::{Endpoint, Finished, Sink, Unsent};
use crate::FleetError;

const URL: &str = "AFORGE_SUPABASE_URL";

/// Upstream has several schemas for the table. A row has the columns of them all, less those that this table lacks.
pub(super) struct Mirror {
    endpoint: Endpoint,
    lacking: RefCell<BTreeSet<String>>,
}

impl Mirror {
    pub(super) fn named(engine: &Engine) -> Result<Option<Self>, FleetError> {
        let Some(url) = engine.variable(URL, &["SUPABASE_URL"]) else { return Ok(None) };
        let key = engine.variable("AFORGE_SUPABASE_KEY", &["SUPABASE_SERVICE_ROLE_KEY", "SUPABASE_KEY"]);
        let key = key.ok_or(FleetError::Invalid(format!("{URL} is set, so set AFORGE_SUPABASE_KEY too")))?;
        let headers =
            [("authorization", format!("Bearer {key}")), ("apikey", key), ("prefer", "return=minimal".into())];
        let headers = headers.map(|(name, value)| (name.to_owned(), value)).into();
        let endpoint = Endpoint::new(URL, (&url, "/rest/v1/arifosmcp_tool_calls"), headers, None)?;
        Ok(Some(Self { endpoint, lacking: RefCell::default() }))
    }
}

impl Sink for Mirror {
    fn name(&self) -> &'static str {
        "supabase"
    }

    fn address(&self) -> &str {
        &self.endpoint.url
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
                "session_id": call.request.session.as_deref().unwrap_or(&call.id),
                "verdict": call.request.ruling.verdict,
                "organ": "A-FORGE",
            })
        };
        Ok(Finished::with(vault, receipt)?.map(row).into_iter().collect())
    }

    fn send(&self, items: &[Value]) -> Result<(), Unsent> {
        let (mut rows, mut lacking) = (items.to_vec(), self.lacking.borrow_mut());
        loop {
            for row in rows.iter_mut().filter_map(Value::as_object_mut) {
                row.retain(|column, _| !lacking.contains(column));
            }
            let Err(unsent) = self.endpoint.post(&rows.as_slice().into()) else { return Ok(()) };
            // These are the words of PostgREST's error PGRST204.
            let is_named = |column: &&String| unsent.cause.contains(&format!("Could not find the '{column}' column"));
            let named = rows.first().and_then(Value::as_object).and_then(|row| row.keys().find(is_named));
            lacking.insert(named.cloned().ok_or(unsent)?);
        }
    }

    fn takes_copies(&self) -> bool {
        false
    }
}
