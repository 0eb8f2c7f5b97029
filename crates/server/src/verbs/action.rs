//! `arif_judge` and `arif_forge`.

use aforge_core::{Decision, Event, FloorStatus};
use aforge_engine::{DecisionRequest, RecordedDecision, Request};
use aforge_plans::{Plan, audit_plan, build_plan, deploy_plan};
use aforge_tools::{Call, Caller, ToolReply, code, files, shell};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::mind::Mind;
use super::plans;
use super::transactions::{self, PlanOptions};
use crate::proposal::{Labels, Proposal, TextOrObject};
use crate::reply::{self, merged};
use crate::{ApiError, Server, jobs};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct JudgeArguments {
    /// A bash command, SQL or a request in words; a plan or its id; {"path", "content"} to write a file; or a business action such as
    /// {"action": "refund", "amount": 50, "currency": "MYR", "customer": "C-1"}.
    #[serde(alias = "subject", alias = "proposal", alias = "action", alias = "task")]
    candidate: Option<TextOrObject>,
    /// From arif_think, in place of a candidate.
    plan_id: Option<String>,
    mode: Option<JudgeMode>,
    /// You will run the command yourself, so it is judged as if there were no sandbox and no undo.
    acts_alone: Option<bool>,
    /// `full` gives the evidence of the floors that pass too.
    verbosity: Option<String>,
    #[serde(flatten)]
    labels: Labels,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum JudgeMode {
    #[serde(alias = "intercept", alias = "validate", alias = "score", alias = "explain", alias = "collapse")]
    Judge,
    /// Ask a person, whatever the rules say.
    #[serde(alias = "escalate")]
    Hold,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ForgeArguments {
    /// The same action that was the candidate. Or a plan, which needs no judge_state_hash, as TOML or as
    /// {"step": [{"name", "run", "needs", "retry", "timeout", "verify", "rollback"}]}.
    #[serde(alias = "command", alias = "instructions", alias = "code", alias = "query")]
    manifest: Option<TextOrObject>,
    /// From arif_judge. It works once, for that action, actor and session.
    judge_state_hash: Option<String>,
    mode: Option<ForgeMode>,
    /// In the mode `code`: python or javascript.
    language: Option<String>,
    #[serde(flatten)]
    options: PlanOptions,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ForgeMode {
    #[default]
    #[serde(alias = "write", alias = "commit", alias = "query")]
    Engineer,
    DryRun,
    /// The manifest is a plan, or one command.
    Plan,
    Resume,
    Status,
    Cancel,
    /// List your plans and background commands.
    Jobs,
    Build,
    Audit,
    Deploy,
    /// The manifest is a program with no files, network or processes. In it, tool(NAME, ARGUMENTS) calls a tool.
    Code,
    /// The manifest is a draft, which is checked as by arif_think's compose.
    Generate,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub(crate) async fn judge(server: &Server, caller: &Caller, arguments: JudgeArguments) -> Result<Value, ApiError> {
    if matches!(arguments.mode, Some(JudgeMode::Other)) {
        return Ok(reply::unavailable(
            "arif_judge has the modes judge and hold; past rulings are in arif_seal's ledger",
        ));
    }
    let is_full = arguments.verbosity.as_deref() == Some("full");
    let asks_for_person = matches!(arguments.mode, Some(JudgeMode::Hold));
    if let Some(text) = plan_text(&arguments) {
        let judge_plan = move |call: &mut Call| {
            plans::judge(call, plans::given(call, &text)?, |request| {
                arguments.labels.add_to(request, &call.caller, &call.context)?;
                request.declared.is_high_risk |= asks_for_person;
                Ok(())
            })
        };
        return server.blocking(caller.clone(), judge_plan).await;
    }
    let asker = caller.clone();
    let has_forge = server.role.has_forge();
    let decision = server.decisions.decide(move |context| {
        let proposal = Proposal::read(arguments.candidate, "candidate", context)?;
        let is_theirs = matches!(proposal, Proposal::Theirs(_));
        let mut request = Request::new(asker.principal(), context, proposal.operation(context)?);
        arguments.labels.add_to(&mut request, &asker, context)?;
        request.declared.is_high_risk |= asks_for_person;
        request.acts_alone = arguments.acts_alone == Some(true) || !has_forge || is_theirs;
        Ok(DecisionRequest::Own(request.into()))
    });
    let decision = decision.await?;
    let in_full = is_full.then(|| in_full(&decision));
    Ok(merged(decided(caller, &decision), in_full.unwrap_or_default()))
}

/// Returns the candidate if it is a plan, or the id of one.
fn plan_text(arguments: &JudgeArguments) -> Option<String> {
    match &arguments.candidate {
        Some(TextOrObject::Text(text)) => plans::is_given_in(text).then(|| text.clone()),
        Some(TextOrObject::Object(fields)) if fields.contains_key("step") || fields.contains_key("steps") => {
            Some(json!(fields).to_string()).filter(|text| Plan::is_in(text))
        }
        Some(TextOrObject::Object(_)) => None,
        None => arguments.plan_id.clone(),
    }
}

/// Returns the reply that gives out a recorded ruling.
pub(super) fn decided(caller: &Caller, decision: &RecordedDecision) -> Value {
    let is_allowed = decision.is_approved || decision.ruling().decision == Decision::Allow;
    let own = json!({
        "judge_state_hash": decision.state_hash,
        "vault_entry_id": decision.receipt,
        "result": {"mutation_allowed": is_allowed && caller.band.may_act(), "seal_allowed": caller.band.may_seal()},
    });
    merged(reply::ruled(decision.ruling(), decision.ticket.as_deref(), decision.is_approved), own)
}

/// A floor scores 1 if it passes and 0 if it fails. One that measured nothing has no score.
fn in_full(decision: &RecordedDecision) -> Value {
    let score = |status| match status {
        FloorStatus::Pass => Some(1),
        FloorStatus::Fail => Some(0),
        FloorStatus::Unknown | FloorStatus::NotApplicable => None,
    };
    let scores: Value =
        decision.ruling().floors.iter().map(|floor| (floor.floor.as_str(), score(floor.status))).collect();
    let can_be_approved =
        decision.ruling().decision == Decision::Hold && decision.ticket.is_some() && !decision.is_approved;
    json!({"floor_evidence": reply::floor_evidence(decision.ruling(), |_| true), "floor_scores": scores, "override_available": can_be_approved})
}

pub(crate) fn forge(call: &mut Call, arguments: ForgeArguments) -> Result<Value, ApiError> {
    call.state_hash = arguments.judge_state_hash.map(|hash| hash.trim().to_lowercase()).filter(|hash| !hash.is_empty());
    let (mode, options) = (arguments.mode.unwrap_or_default(), &arguments.options);
    let is_of_command = arguments.manifest.clone().is_some_and(|manifest| !plans::is_given_in(&manifest.into_text()));
    match (mode, plan_in(call, mode, arguments.manifest.as_ref(), options)?) {
        (ForgeMode::DryRun, Some(plan)) => return transactions::simulate(call, plan),
        // A command that is run as a plan is judged again as its step, and a hash for the command is not the plan's.
        (_, Some(plan)) if is_of_command => return transactions::start(call, plan, options),
        (_, Some(plan)) => {
            return match plans::redeem_hash(call, &plan)? {
                Some(refusal) => Ok(refusal),
                None => transactions::start(call, plan, options),
            };
        }
        _ => {}
    }
    let result = match (mode, arguments.manifest) {
        (ForgeMode::Resume, _) => return transactions::resume(call, options),
        (ForgeMode::Status, _) => return transactions::status(call, options),
        (ForgeMode::Cancel, _) => return transactions::cancel(call, options),
        (ForgeMode::Jobs, _) => return Ok(json!({"result": jobs::list(call, None)?})),
        (ForgeMode::Generate, draft) => {
            let (mind, draft) = (Mind::new(call, None), draft.ok_or(ApiError::missing("manifest"))?.into_text());
            return mind.answer(mind.compose(&draft, [None, arguments.language], &[]));
        }
        (ForgeMode::DryRun, manifest) => {
            return Ok(merged(super::think::simulated(call, manifest, "manifest")?, json!({"status": "simulated"})));
        }
        (ForgeMode::Code, Some(TextOrObject::Text(source))) => code::run(call, arguments.language.as_deref(), source)?,
        (ForgeMode::Code, _) => return Err(ApiError::missing("code")),
        (ForgeMode::Engineer, _) if call.state_hash.is_none() => {
            call.caller.needs_to_act()?;
            let why = "nothing has run; call arif_judge with this action, and pass on its judge_state_hash";
            return Ok(
                json!({"status": "held", "verdict": "HOLD", "effective_verdict": "HOLD", "reason_code": "JUDGE_SEAL_REQUIRED", "reasons": [why]}),
            );
        }
        (ForgeMode::Engineer, manifest) => engineer(call, manifest)?,
        _ => return Ok(reply::unavailable("arif_forge has no such mode; its schema lists them")),
    };
    let ToolReply::Answered(answer) = &result else { return Ok(result.to_json()) };
    let Some(run) = &answer.run else { return Ok(result.to_json()) };
    let trace = match call.tools.engine.vault()?.receipt(&run.id)?.map(|receipt| receipt.event) {
        Some(Event::Intent { gate, .. }) => gate,
        _ => Vec::new(),
    };
    Ok(json!({"verdict": run.verdict, "vault_entry_id": run.id, "execution_trace": trace, "result": result.to_json()}))
}

fn engineer(call: &mut Call, manifest: Option<TextOrObject>) -> Result<ToolReply, ApiError> {
    let proposal = Proposal::read(manifest, "manifest", &call.context)?;
    call.caller.needs_to_act()?;
    match proposal {
        Proposal::Command(operation) => Ok(shell::run(call, call.request(operation))?),
        Proposal::Write(write) => Ok(files::write(call, write)?),
        Proposal::Theirs(_) => Err(ApiError::Invalid(
            "the forge runs commands and writes files, and your own application carries out words or a business action; \
             if this is a command, give it as {\"command\": …}".to_owned(),
        )),
    }
}

/// The plan that a call asks to have started or checked, if it asks for one.
fn plan_in(
    call: &Call,
    mode: ForgeMode,
    manifest: Option<&TextOrObject>,
    options: &PlanOptions,
) -> Result<Option<Plan>, ApiError> {
    let (folder, text) = (&call.context.cwd, manifest.cloned().map(TextOrObject::into_text));
    let is_wanted =
        matches!(mode, ForgeMode::Plan) || (matches!(mode, ForgeMode::Engineer) && options.background == Some(true));
    if matches!(mode, ForgeMode::Build | ForgeMode::Audit | ForgeMode::Deploy) {
        call.caller.needs_to_act()?;
    }
    Ok(Some(match (mode, text, &options.plan_id) {
        (ForgeMode::Build, ..) => build_plan(folder, None, &[])?,
        (ForgeMode::Audit, ..) => audit_plan(folder)?,
        (ForgeMode::Deploy, ..) if call.context.project() == Some(folder) => deploy_plan(&call.context)?,
        (ForgeMode::Deploy, ..) => {
            return Err(ApiError::Invalid("only a server at a project's root can deploy".to_owned()));
        }
        _ if !matches!(mode, ForgeMode::Plan | ForgeMode::Engineer | ForgeMode::DryRun) => return Ok(None),
        (_, None, Some(id)) => plans::runnable(call, id)?,
        (_, Some(text), _) if plans::is_given_in(&text) => plans::given(call, &text)?,
        _ if !is_wanted => return Ok(None),
        // A plan with a mistake in it must not be run as a command.
        (_, Some(text), _) if text.trim_start().starts_with('{') || text.contains("[[step") => Plan::parse(&text)?,
        (_, text, _) => Plan::of_command(&text.ok_or(ApiError::missing("manifest"))?)?,
    }))
}
