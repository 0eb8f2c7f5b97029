//! `arif_init`.

use aforge_core::{Band, Operation, Verdict};
use aforge_judge::FLOORS;
use aforge_tools::{Call, session_id};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use strum::VariantArray;

use crate::{ApiError, Server, reply};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct InitArguments {
    mode: Option<Mode>,
    /// OBSERVE_ONLY, LIMITED_MUTATE or FULL. You get no more than your key has, which is also the default.
    requested_authority: Option<String>,
    /// Needed to resume or validate.
    session_token: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    #[serde(alias = "light")]
    Init,
    Resume,
    Validate,
    /// As validate, but a key will do in place of a token.
    Status,
    #[serde(alias = "canary", alias = "triage")]
    Preflight,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub(crate) fn init(server: &Server, call: &mut Call, arguments: InitArguments) -> Result<Value, ApiError> {
    let mode = arguments.mode.unwrap_or_default();
    match mode {
        Mode::Other => {
            return Ok(reply::unavailable("arif_init has the modes init, resume, validate, status and preflight"));
        }
        Mode::Preflight => {
            let tools = json!(server.registered_tools());
            let hash = format!("{:x}", Sha256::digest(tools.to_string()));
            return Ok(json!({"total_count": tools.as_array().map(Vec::len), "tools": tools, "catalog_hash": hash}));
        }
        Mode::Resume | Mode::Validate if arguments.session_token.as_ref().is_none_or(String::is_empty) => {
            return Err(ApiError::missing("session_token"));
        }
        Mode::Init | Mode::Resume | Mode::Validate | Mode::Status => {}
    }
    if let Some(wanted) = arguments.requested_authority {
        let unknown = |_| {
            ApiError::Invalid(
                "requested_authority is OBSERVE_ONLY, SYSTEM_CRON_WRITE, LIMITED_MUTATE, FULL or SOVEREIGN".to_owned(),
            )
        };
        call.caller.band = call.caller.band.narrowed_to(wanted.trim().parse::<Band>().map_err(unknown)?);
    }
    if matches!(mode, Mode::Init) {
        call.caller.session = Some(session_id(call.caller.band)?);
    }
    let ((token, claims), band) = (server.keys.token_for(&call.caller)?, call.caller.band);
    let note = call
        .caller
        .is_anonymous()
        .then_some("with no API key a caller can only observe; `aforge actors add` makes one");
    let state = call.session_state()?;
    let floors: Vec<&str> = FLOORS.iter().map(|(name, _)| *name).collect();
    // A caller that cannot act is told at once what the judge would say to any change.
    let mut verdict = Value::Null;
    if !band.may_act() {
        let change = call.request(Operation::Shell { script: "mkdir a-new-folder".to_owned() });
        verdict = json!({"verdict": call.tools.engine.evaluate(&call.context, change)?.ruling().verdict});
    }
    let session = json!({
        "constitutional_context": {"floors_active": floors, "policy": call.context.policy_in_force()},
        "verdict_range": Verdict::VARIANTS,
        "session_token": token,
        "act_claims": claims,
        "actor_verified": !call.caller.is_anonymous(),
        "reasons": note.as_slice(),
        "result": {"mutation_allowed": band.may_act(), "seal_allowed": band.may_seal(), "stopped_for": state.stopped_for, "vitality": state.vitality.score()},
    });
    Ok(reply::merged(session, verdict))
}
