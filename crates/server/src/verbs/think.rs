//! `arif_think`, as far as it can go with no model.

use aforge_forge::FLOORS;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::Call;
use crate::proposal::{Proposal, TextOrObject};
use crate::{Fault, reply};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ThinkArguments {
    /// An action, in any form that arif_judge takes.
    #[serde(alias = "prompt", alias = "input", alias = "question", alias = "target", alias = "action_plan")]
    query: Option<TextOrObject>,
    mode: Option<Mode>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    #[serde(alias = "think", alias = "critique", alias = "verify", alias = "simulate", alias = "plan_review")]
    Reason,
    Axioms,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub(crate) fn floors() -> Value {
    (1..)
        .zip(FLOORS)
        .map(|(number, (name, passes))| json!({"floor": format!("F{number}"), "name": name, "passes_when": passes}))
        .collect()
}

pub(crate) fn think(call: &mut Call, arguments: ThinkArguments) -> Result<Value, Fault> {
    let is_words = matches!(&arguments.query, Some(TextOrObject::Text(text)) if call.workplace.is_prose(text));
    match arguments.mode.unwrap_or_default() {
        Mode::Axioms => Ok(json!({"result": {"floors": floors()}})),
        Mode::Reason if !is_words => simulated(call, arguments.query, "query"),
        _ => Ok(reply::unavailable(
            "reasoning in words takes a model, and this release has none; give a command, and its effects are worked out",
        )),
    }
}

/// A ruling that grants nothing and is not recorded.
pub(super) fn simulated(call: &Call, action: Option<TextOrObject>, argument: &str) -> Result<Value, Fault> {
    let action = call.action(Proposal::read(action, argument, &call.workplace)?.operation(&call.workplace)?);
    let is_contained = call.server.forge.contains(&action)?;
    let ruling = call.server.forge.check_with(&call.workplace, &action, is_contained, &call.evidence).ruling;
    let (unknown, known): (Vec<_>, Vec<_>) = ruling
        .effects
        .iter()
        .filter(|effect| !effect.kind.is_routine())
        .take(100)
        .partition(|effect| effect.kind.is_opaque());
    let [facts, unknowns] = [known, unknown]
        .map(|effects| effects.iter().map(|effect| format!("{} {}", effect.kind, effect.target)).collect::<Vec<_>>());
    let inferences: Vec<_> = ruling.findings.iter().take(100).map(|finding| &finding.reason).collect();
    let result = json!({"simulated": true, "result": {"facts": facts, "inferences": inferences, "unknowns": unknowns}});
    Ok(reply::merged(reply::ruled(&ruling, None, false), result))
}
