//! Rulings as JSON, under the names that clients of arifOS read.

use aforge_core::{Decision, EffectKind, FloorStatus, Place, Ruling, Verdict, mask_secrets};
use aforge_engine::Refusal;
use aforge_vault::Ticket;
use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::ApiError;
use crate::callers::{Caller, random_id};

/// A glob can yield thousands.
const SHOWN_ITEMS: usize = 20;

/// The fields of `over` replace those of `under`.
pub(crate) fn merged(mut under: Value, over: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (under.as_object_mut(), over) {
        fields.extend(more);
    }
    under
}

pub(crate) fn call_hash(tool: &str, arguments: &Value) -> String {
    format!("sha256:{:x}", Sha256::digest(format!("{tool}\n{arguments}")))
}

pub(crate) fn enveloped(answer: Value, tool: &str, caller: &Caller, call_hash: String) -> Result<Value, ApiError> {
    let mut verbs = vec!["arif_init", "arif_observe", "arif_think", "arif_route", "arif_memory", "arif_judge"];
    verbs.extend(
        caller.band.may_act().then_some("arif_forge").into_iter().chain(caller.band.may_seal().then_some("arif_seal")),
    );
    let envelope = json!({
        "status": "completed",
        "tool": tool,
        "verdict": Verdict::Seal,
        "effective_verdict": Verdict::Seal,
        "session_id": caller.session,
        "actor": {"actor_id": caller.name, "actor_verified": !caller.is_anonymous(), "authority_level": caller.band},
        "autonomy_band": caller.band,
        "band": caller.band,
        "authority": caller.band,
        "allowed_next_verbs": verbs,
        "trace_id": random_id("trc-")?.get(..16),
        "call_hash": call_hash,
        "timestamp": Timestamp::now(),
    });
    Ok(merged(envelope, answer))
}

/// For what this release cannot do.
pub(crate) fn unavailable(why: &str) -> Value {
    let verdict = Verdict::Sabar;
    json!({"status": "unavailable", "verdict": verdict, "effective_verdict": verdict, "reason_code": "NOT_AVAILABLE", "reasons": [why]})
}

pub(crate) fn passed(run: &str, ruling: &Ruling) -> Value {
    let verdict = if ruling.decision == Decision::Allow { ruling.verdict } else { Verdict::Seal };
    json!({"status": "completed", "decision": Decision::Allow, "verdict": verdict, "run_id": run})
}

pub(crate) fn refused(refusal: &Refusal) -> Value {
    let status = if refusal.ruling.decision == Decision::Deny { "denied" } else { "held" };
    merged(
        ruled(&refusal.ruling, refusal.ticket.as_deref(), false),
        json!({"status": status, "vault_entry_id": refusal.receipt}),
    )
}

pub(crate) fn is_refusal(reply: &Value) -> bool {
    matches!(reply.get("status").and_then(Value::as_str), Some("held" | "denied"))
}

/// A refusal as one sentence.
pub(crate) fn in_words(refusal: &Value) -> String {
    let [status, why, next] = ["/status", "/reasons/0", "/next_safe_action/action"]
        .map(|at| refusal.pointer(at).and_then(Value::as_str).unwrap_or_default());
    format!("{status}: {why}; {next}")
}

pub(crate) fn ruled(ruling: &Ruling, ticket: Option<&Ticket>, is_approved: bool) -> Value {
    let verdict = if is_approved { Verdict::Seal } else { ruling.verdict };
    let (decision, findings) = (verdict.decision(), || ruling.findings.iter().take(SHOWN_ITEMS));
    let failed: Vec<&str> = ruling
        .floors
        .iter()
        .filter(|floor| floor.status == FloorStatus::Fail)
        .map(|floor| floor.floor.as_str())
        .collect();
    let reasons: Vec<String> = [&ruling.reason]
        .into_iter()
        .chain(findings().skip(1).map(|finding| &finding.reason))
        .map(|reason| mask_secrets(reason))
        .collect();
    let next = match (decision, ticket) {
        (Decision::Allow, _) => "go ahead".to_owned(),
        (Decision::Hold, Some(ticket)) => {
            format!("ask a person to run `aforge approve {}`, and then make the same call again", ticket.id)
        }
        (Decision::Hold, None) => "supply what the reason asks for, and call again".to_owned(),
        (Decision::Deny, _) => "stop; no approval can allow this".to_owned(),
    };
    let is_lasting = failed.contains(&"F1");
    let reversibility = match ruling.floors.first().map(|amanah| amanah.status) {
        Some(FloorStatus::Pass) => "reversible",
        Some(FloorStatus::Fail) => "irreversible",
        _ => "unknown",
    };
    let is_outward = ruling.effects.iter().any(|effect| effect.kind.is_outward() && effect.kind != EffectKind::Fetch);
    let blast_radius = match ruling.decision {
        Decision::Deny => "critical",
        Decision::Hold if is_lasting || is_outward => "high",
        _ if is_outward => "medium",
        _ => "low",
    };
    let effects = ruling.effects.iter().filter(|effect| !effect.kind.is_routine()).take(SHOWN_ITEMS);
    let effects = effects.map(|effect| json!({"kind": effect.kind, "target": effect.target, "place": effect.place}));
    let statuses = ruling.floors.iter().map(|floor| (floor.floor.as_str(), floor.status.to_string()));
    let evidence = floor_evidence(ruling, |status| matches!(status, FloorStatus::Fail | FloorStatus::Unknown));
    let lists = [("floors", statuses.collect()), ("floor_evidence", evidence), ("effects", effects.collect())];
    let fields = json!({
        "verdict": verdict,
        "effective_verdict": if decision == Decision::Allow { Verdict::Seal } else { verdict },
        "decision": decision,
        "reason_code": if is_approved { "APPROVED_BY_PERSON" } else { reason_code(ruling) },
        "constitutional_check": {
            "hold_required": decision == Decision::Hold,
            "hold_reason": reasons.first().filter(|_| decision == Decision::Hold),
            "floor_passed": failed.is_empty(),
            "failed_floors": failed,
        },
        "reasons": reasons,
        "rules": findings().map(|finding| &finding.rule).collect::<Vec<_>>(),
        "risk": {"blast_radius": blast_radius, "reversibility": reversibility, "human_confirmation_required": decision == Decision::Hold && ticket.is_some()},
        "next_safe_action": {"action": next, "reason": findings().next().and_then(|finding| finding.instead.as_ref())},
        "ticket_id": ticket.map(|ticket| &ticket.id),
    });
    merged(fields, Value::from_iter::<[(&str, Value); 3]>(lists))
}

pub(crate) fn floor_evidence(ruling: &Ruling, is_shown: impl Fn(FloorStatus) -> bool) -> Value {
    let shown = ruling.floors.iter().filter(|floor| is_shown(floor.status));
    shown.map(|floor| (floor.floor.as_str(), floor.evidence.as_str())).collect()
}

fn reason_code(ruling: &Ruling) -> &'static str {
    let does = |is_wanted: fn(EffectKind) -> bool| {
        ruling.effects.iter().any(|effect| is_wanted(effect.kind) && effect.place != Place::Scratch)
    };
    let rule = ruling.findings.first().map(|finding| finding.rule.as_str()).unwrap_or_default();
    match (ruling.verdict, rule) {
        (Verdict::Void, "catastrophe.privilege" | "catastrophe.tamper") => "UNAUTHORIZED_PRIVILEGE_ESCALATION",
        (Verdict::Void, rule) if rule.starts_with("catastrophe.") => "IRREVERSIBLE_DESTRUCTION_FORBIDDEN",
        (Verdict::Void, _) => "FORBIDDEN",
        (Verdict::Sabar, "unreadable-command") => "SABAR_AMBIGUITY_GATE",
        (Verdict::Sabar, _) => "NEEDS_EVIDENCE",
        (_, "ceilings.amount" | "ceilings.files_deleted") => "HIGH_BLAST_RADIUS_ESCALATION",
        (Verdict::Hold | Verdict::Hold888, _) => "NEEDS_REVIEW",
        _ if does(|kind| kind == EffectKind::Refund) => "REVERSIBLE_MICRO_TRANSACTION_APPROVED",
        _ if does(|kind| {
            kind.changes_files() || kind.is_opaque() || (kind.is_outward() && kind != EffectKind::Fetch)
        }) =>
        {
            "CHANGE_AUTHORIZED"
        }
        _ => "READ_ONLY_AUTHORIZED",
    }
}
