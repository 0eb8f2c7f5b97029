//! `arif_seal`.

use aforge_core::{Digest, Event, Receipt, mask_secrets};
use aforge_engine::Unverified;
use aforge_tools::{Call, Caller, text_of};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{ApiError, reply};

const LASTING_TIERS: [&str; 5] = ["", "permanent", "immutable", "canon", "sacred"];
const SUMMARY_LENGTH: usize = 500;
const LISTED_RECEIPTS: usize = 20;
/// A search of the ledger looks no further back than this.
const SEARCHED_RECEIPTS: usize = 50_000;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct SealArguments {
    mode: Option<Mode>,
    /// The ledger keeps its digest, and its start with secrets masked.
    #[serde(alias = "data")]
    #[schemars(with = "Option<String>")]
    payload: Option<Value>,
    seal_purpose: Option<String>,
    /// Ties the seal to a ruling of yours.
    judge_state_hash: Option<String>,
    /// Only `permanent` can be honoured, since the ledger cannot forget.
    tier: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    Seal,
    #[serde(alias = "chain", alias = "audit")]
    Verify,
    #[serde(alias = "list", alias = "changelog")]
    Ledger,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub(crate) fn seal(call: &mut Call, arguments: SealArguments) -> Result<Value, ApiError> {
    let caller = &call.caller;
    caller.needs(
        caller.band.may_act() || caller.band.may_seal() || caller.oversees(),
        "the ledger takes the LIMITED_MUTATE band",
    )?;
    match arguments.mode.unwrap_or_default() {
        Mode::Other => return Ok(reply::unavailable("arif_seal has the modes seal, verify and ledger")),
        Mode::Ledger => return Ok(json!({"result": {"entries": receipts(call, LISTED_RECEIPTS, |_| true)?}})),
        Mode::Verify => {
            let result = verified(call)?;
            if result.get("valid") == Some(&Value::Bool(true)) {
                return Ok(json!({"result": result}));
            }
            return Ok(json!({"verdict": "VOID", "effective_verdict": "VOID", "result": result}));
        }
        Mode::Seal => caller.needs(caller.band.may_seal(), "sealing takes the FULL band")?,
    }
    call.needs_good_standing()?;
    if let Some(tier) = arguments.tier.filter(|tier| !LASTING_TIERS.contains(&tier.trim().to_lowercase().as_str())) {
        let why = format!(
            "every entry of the ledger is permanent, so the tier {tier:.40} cannot be honoured; keep what should expire with arif_memory"
        );
        return Err(ApiError::Invalid(why));
    }
    let payload =
        arguments.payload.map(text_of).filter(|payload| !payload.is_empty()).ok_or(ApiError::missing("payload"))?;
    let mut vault = call.tools.engine.vault()?;
    let decision = arguments.judge_state_hash.filter(|hash| !hash.is_empty()).map(|hash| {
        let own = aforge_engine::decision_named(&vault, hash.trim())?;
        let own =
            own.filter(|(receipt, _)| receipt.event.request().is_some_and(|request| request.actor.name == caller.name));
        own.map(|(receipt, _)| receipt.id)
            .ok_or(ApiError::NotFound("that judge_state_hash names no ruling of yours".to_owned()))
    });
    let start = |text: &str| mask_secrets(text).chars().take(SUMMARY_LENGTH).collect();
    let receipt = vault.record(Event::Seal {
        actor: caller.actor(),
        session: caller.session.clone(),
        purpose: start(&arguments.seal_purpose.unwrap_or_default()),
        payload: Digest::of_bytes(payload.as_bytes()),
        summary: start(&payload),
        decision: decision.transpose()?,
    })?;
    let (size, hash) = vault.position_of(&receipt.id)?;
    Ok(json!({"entry_id": receipt.id, "chain_hash": hash, "ledger_size": size, "permanence_flag": true}))
}

pub(crate) fn verified(call: &Call) -> Result<Value, ApiError> {
    match call.tools.engine.verify_vault(None, None) {
        Ok(verified) => Ok(json!({"valid": true, "rowCount": verified.entries(), "root": verified.root()})),
        Err(Unverified::Broken(cause)) => Ok(json!({"valid": false, "reason": cause.to_string()})),
        Err(failure) => Err(ApiError::Internal(failure.to_string())),
    }
}

/// A receipt that is no actor's, such as an outcome or an approval, is only for those who oversee.
pub(crate) fn may_see(caller: &Caller, receipt: &Receipt) -> bool {
    let actor = match &receipt.event {
        Event::Seal { actor, .. } => Some(actor),
        event => event.request().map(|request| &request.actor),
    };
    actor.map_or(caller.oversees(), |actor| caller.sees(&actor.name))
}

/// The newest of those that the caller may see.
pub(crate) fn receipts(
    call: &Call,
    max: usize,
    is_wanted: impl Fn(&Receipt) -> bool,
) -> Result<Vec<Receipt>, ApiError> {
    let (mut found, mut searched) = (Vec::new(), 0);
    call.tools.engine.vault()?.each_before(i64::MAX, |_, receipt| {
        if may_see(&call.caller, &receipt) && is_wanted(&receipt) && found.len() < max {
            found.push(receipt);
        }
        searched += 1;
        Ok(found.len() < max && searched < SEARCHED_RECEIPTS)
    })?;
    Ok(found)
}
