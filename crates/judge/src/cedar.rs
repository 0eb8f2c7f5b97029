//! Puts one effect to a set of Cedar policies, and turns the answer into findings.
//!
//! Cedar itself skips a policy that fails to evaluate. Here such a policy holds the action.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use aforge_core::{Actor, Effect, EffectKind, Finding, RuleId, Verdict};
use cedar_policy::{
    Authorizer, Context, Effect as Polarity, Entities, Entity, EntityId, EntityUid, PolicyId, PolicySet, Request,
    RestrictedExpression as Value, Schema, ValidationMode, Validator,
};
use miette::Diagnostic;

use crate::{PolicyError, Source};

pub const SCHEMA: &str = include_str!("../policy/schema.cedarschema");
pub const DEFAULT_RULES: &str = include_str!("../policy/default.cedar");
/// Cedar recurses on brackets, and on each operator of a chain.
const MAX_NESTING: usize = 64;
const MAX_RULE_LEN: usize = 8000;
/// Cedar takes up to 600 bytes of memory for each word or sign. A file, and its text, count as a few more.
pub(crate) const MAX_POLICY_TOKENS: usize = 300_000;
const TOKENS_PER_FILE: usize = 1000;
const BYTES_PER_TOKEN: usize = 32;

pub(crate) struct Rules {
    pub policies: PolicySet,
    /// Names the policies that have no `@id`.
    file: String,
}

/// All that a policy can ask about one effect.
pub(crate) struct CedarRequest<'a> {
    pub effect: &'a Effect,
    pub actor: &'a Actor,
    pub project: Option<&'a Path>,
    pub contained: bool,
    pub strict: bool,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct CedarResponse {
    pub permitted: bool,
    /// Each reason still has `{target}` in it, and lacks the part of the command.
    pub findings: Vec<Finding>,
}

impl Rules {
    /// `room` is what the files before this one have left of [`MAX_POLICY_TOKENS`].
    pub(crate) fn validated(source: &Source, room: &mut usize) -> Result<Self, PolicyError> {
        if let Some((offset, problem)) = too_intricate(&source.text, room) {
            return Err(PolicyError::at(source, offset, problem));
        }
        let policies: PolicySet = source.text.parse().map_err(|error| located(source, &error))?;
        let (schema, _) =
            Schema::from_cedarschema_str(SCHEMA).map_err(|error| PolicyError::at(source, 0, error.to_string()))?;
        let checked = Validator::new(schema).validate(&policies, ValidationMode::Strict);
        if let Some(error) = checked.validation_errors().next() {
            return Err(located(source, error));
        }
        if policies.templates().next().is_some() {
            let offset = source.text.find('?').unwrap_or(0);
            return Err(PolicyError::at(source, offset, "a template applies to nothing here; write the policy out"));
        }
        if let Some(name) = policies.policies().find_map(|policy| verdict_of(policy).err()) {
            let offset = source.text.find(&format!("\"{name}\"")).unwrap_or(0);
            let problem =
                format!("`{name}` is not a verdict for this policy; a forbid takes SABAR, HOLD, HOLD_888 or VOID");
            return Err(PolicyError::at(source, offset, problem));
        }
        Ok(Self { policies, file: source.path.file_name().unwrap_or_default().to_string_lossy().into_owned() })
    }

    pub(crate) fn has_permits(&self) -> bool {
        self.policies.policies().any(|policy| policy.effect() == Polarity::Permit)
    }

    pub(crate) fn ask(&self, question: &CedarRequest<'_>) -> CedarResponse {
        let failed = |cause: String| CedarResponse { permitted: false, findings: vec![policy_failure(&cause)] };
        let (request, entities) = match question.as_request() {
            Ok(parts) => parts,
            Err(error) => return failed(error.to_string()),
        };
        let response = Authorizer::new().is_authorized(&request, &self.policies, &entities);
        if let Some(error) = response.diagnostics().errors().next() {
            return failed(format!("{}: {error}", self.file));
        }
        let mut findings: Vec<Finding> = response.diagnostics().reason().filter_map(|id| self.finding(id)).collect();
        findings.sort_by_cached_key(|finding| finding.rule.to_string());
        CedarResponse { permitted: response.decision() == cedar_policy::Decision::Allow, findings }
    }

    fn finding(&self, id: &PolicyId) -> Option<Finding> {
        let policy = self.policies.policy(id)?;
        let verdict = verdict_of(policy).unwrap_or(Verdict::Hold888);
        let rule = policy.annotation("id").map_or_else(|| format!("{}#{id}", self.file), str::to_owned);
        let why =
            policy.annotation("why").map_or_else(|| format!("falls under a rule in {}", self.file), str::to_owned);
        let instead = policy.annotation("instead").map(str::to_owned);
        (verdict != Verdict::Seal).then(|| Finding { instead, ..Finding::new(verdict, rule.into(), why) })
    }
}

pub(crate) fn policy_failure(cause: &str) -> Finding {
    Finding::new(Verdict::Hold, RuleId::PolicyError, format!("could not be judged, because a policy failed: {cause}"))
}

/// A permit can only allow, and a forbid can only stop.
fn verdict_of(policy: &cedar_policy::Policy) -> Result<Verdict, &str> {
    let forbids = policy.effect() == Polarity::Forbid;
    let Some(name) = policy.annotation("verdict") else {
        return Ok(if forbids { Verdict::Hold888 } else { Verdict::Seal });
    };
    name.to_uppercase().parse().ok().filter(|verdict| (*verdict >= Verdict::Sabar) == forbids).ok_or(name)
}

fn too_intricate(text: &str, room: &mut usize) -> Option<(usize, String)> {
    *room = room.saturating_sub(TOKENS_PER_FILE + text.len() / BYTES_PER_TOKEN);
    let (mut depth, mut length, mut rest) = (0_usize, 0, text.char_indices().peekable());
    while let Some((offset, character)) = rest.next() {
        let goes_on = character.is_alphanumeric() && rest.peek().is_some_and(|(_, next)| next.is_alphanumeric());
        *room = room.saturating_sub(usize::from(!goes_on && !character.is_whitespace()));
        match character {
            '"' => {
                while let Some((_, '\\')) = rest.find(|(_, next)| "\"\\".contains(*next)) {
                    rest.next();
                }
            }
            '/' if rest.next_if(|(_, next)| *next == '/').is_some() => {
                rest.find(|(_, next)| "\r\n".contains(*next));
            }
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.saturating_sub(1),
            ';' => length = 0,
            _ => length += usize::from(!character.is_whitespace()),
        }
        if depth > MAX_NESTING {
            return Some((offset, format!("brackets nest deeper than the limit of {MAX_NESTING}")));
        } else if length > MAX_RULE_LEN {
            return Some((
                offset,
                format!("this rule's code is over the limit of {MAX_RULE_LEN} characters; split it"),
            ));
        } else if *room == 0 {
            let problem = format!("the Cedar files together are over the limit of {MAX_POLICY_TOKENS} words and signs");
            return Some((offset, format!("{problem}; join rules with `like` or a set")));
        }
    }
    None
}

fn located(source: &Source, error: &impl Diagnostic) -> PolicyError {
    let label = error.labels().and_then(|mut labels| labels.next());
    let hint = error.help().map(|help| help.to_string()).or_else(|| Some(label.as_ref()?.label()?.to_owned()));
    let hint = hint.unwrap_or_else(|| "`aforge policy schema` shows what a policy may ask about".to_owned());
    PolicyError::at(source, label.map_or(0, |label| label.offset()), format!("{error}; {hint}"))
}

impl CedarRequest<'_> {
    pub(crate) fn exists(&self) -> bool {
        self.effect.files != Some(0)
    }

    fn as_request(&self) -> Result<(Request, Entities), Box<dyn std::error::Error>> {
        let effect = self.effect;
        let uid = |kind: &str, id: &str| {
            kind.parse().map(|kind| EntityUid::from_type_name_and_id(kind, EntityId::new(id))).map_err(Box::new)
        };
        let text = |text: &str| Value::new_string(text.to_owned());
        let number = |number: Option<u64>| Value::new_long(number.unwrap_or(0).try_into().unwrap_or(i64::MAX));
        let named = |fields: Vec<(&str, Value)>| -> HashMap<_, _> {
            fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
        };

        let (actor, action, target) =
            (uid("Actor", &self.actor.name)?, uid("Action", effect.kind.into())?, uid("Target", &effect.target)?);
        let path = self
            .project
            .and_then(|root| Path::new(&effect.target).strip_prefix(root).ok()?.to_str())
            .unwrap_or_default();
        let model = self.actor.model.as_deref().unwrap_or_default();
        let groups = groups_of(effect.kind).map(|group| uid("Action", group)).collect::<Result<_, _>>()?;
        let entities = [
            Entity::new(
                actor.clone(),
                named(vec![("name", text(&self.actor.name)), ("model", text(model))]),
                HashSet::new(),
            )?,
            Entity::new_no_attrs(action.clone(), groups),
            Entity::new(
                target.clone(),
                named(vec![("name", text(&effect.target)), ("path", text(path)), ("place", text(effect.place.into()))]),
                HashSet::new(),
            )?,
        ];
        let context = Context::from_pairs(named(vec![
            ("program", text(&effect.program)),
            ("command", text(&effect.callers().next().unwrap_or_default().join(" "))),
            ("exists", Value::new_bool(self.exists())),
            ("files", number(effect.files)),
            ("amount", number(effect.amount)),
            ("currency", text(&effect.currency)),
            ("branches", Value::new_set(effect.branches.iter().map(|branch| text(branch)))),
            ("contained", Value::new_bool(self.contained)),
            ("strict", Value::new_bool(self.strict)),
        ]))?;
        Ok((Request::new(actor, action, target, context, None)?, Entities::from_entities(entities, None)?))
    }
}

pub(crate) fn groups_of(kind: EffectKind) -> impl Iterator<Item = &'static str> {
    let groups = [
        ("changes_files", kind.changes_files()),
        ("destroys_files", kind.destroys_files()),
        ("opaque", kind.is_opaque()),
        ("outward", kind.is_outward()),
    ];
    groups.into_iter().filter_map(|(group, belongs)| belongs.then_some(group))
}
