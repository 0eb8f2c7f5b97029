//! From effects to a verdict. Each effect is ruled on alone, then the action as a whole, and the worst finding wins.

use std::path::{Path, PathBuf};

use aforge_core::{
    Action, Capability, Decision, Digest, Effect, EffectKind, Evidence, Finding, Operation, Place, Reversibility,
    Rights, RuleId, Ruling, Verdict, host_matches, is_loopback, wildcard,
};
use serde::{Deserialize, Serialize};

use crate::cedar::CedarRequest;
use crate::rights::{DerivedRights, Trust};
use crate::{AgentRule, Policy, agent_rules, floors, profiles, screen_request};

pub struct PolicyInput<'a> {
    pub action: &'a Action,
    pub effects: Vec<Effect>,
    pub project: Option<&'a Path>,
    pub home: &'a Path,
    /// The paths inside a folder that an effect takes with it. Asked only if the user has Cedar rules.
    pub contents: &'a dyn Fn(&Effect) -> Vec<String>,
    /// Whether a sandbox and a snapshot will surround the action.
    pub contained: bool,
    pub evidence: &'a Evidence,
    /// The rules in the actor's own settings, if the actor is a coding agent.
    pub agent_rules: &'a [AgentRule],
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Judgement {
    pub ruling: Ruling,
    pub rights: Rights,
    /// What a part of the command needs but does not get, because another part is not understood.
    pub withheld: Vec<String>,
    pub project: Option<PathBuf>,
    pub(crate) policy: Option<Digest>,
    #[serde(default)]
    pub(crate) needs_two: bool,
    /// Why the kill switch ends this session, if it does.
    #[serde(default)]
    pub stop_cause: Option<String>,
    /// The database servers that the action changes, and that neither the policy nor an approval of it opens.
    #[serde(default)]
    pub unopened_servers: Vec<String>,
}

impl Judgement {
    pub fn is_policy_unavailable(&self) -> bool {
        self.policy.is_none()
    }

    /// Stands in while a policy file has a mistake in it, or a judge cannot be reached. It gets no grant.
    pub fn policy_unavailable(rule: RuleId, reason: String, effects: Vec<Effect>) -> Self {
        let finding = Finding::new(Verdict::Hold, rule, reason);
        let (ruling, policy) = (Ruling::new(vec![finding], effects, ""), None);
        Self {
            ruling,
            rights: Rights::default(),
            withheld: Vec::new(),
            project: None,
            policy,
            needs_two: false,
            stop_cause: None,
            unopened_servers: Vec::new(),
        }
    }
}

impl Policy {
    pub fn judge(&self, case: PolicyInput<'_>) -> Judgement {
        let (mut findings, mut trust) = (Vec::new(), Trust::Understood);
        let mut unopened_servers = Vec::new();
        for effect in &case.effects {
            let (found, is_allowed) = self.rule_on(effect, &case);
            if effect.place == Place::Database && !is_allowed && !unopened_servers.contains(&effect.target) {
                unopened_servers.push(effect.target.clone());
            }
            let is_unseen = effect.kind.is_opaque() || found.iter().any(|finding| finding.verdict == Verdict::Partial);
            if is_unseen {
                trust = trust.min(if is_allowed { Trust::Vouched } else { Trust::Unseen });
            }
            let found = found.into_iter().chain(profiles::objection(&case, effect));
            findings.extend(found.map(|finding| case.worded(finding, effect)));
        }
        findings.extend(self.over_the_deletion_ceiling(&case));
        findings.extend(case.thrashing());
        findings.extend(match &case.action.operation {
            Operation::Ask(call) => call.said.as_deref().and_then(screen_request),
            Operation::Code { .. } if !case.contained => {
                Some(Finding::new(Verdict::Void, RuleId::CodeSandbox, "code mode needs a sandbox; run `aforge doctor`"))
            }
            Operation::Code { language, source } => {
                aforge_inspect::forbidden_in(*language, source).map(|fault| Finding {
                    instead: Some("use `tool(NAME, ARGUMENTS)`, which passes the gate".to_owned()),
                    ..Finding::new(Verdict::Void, RuleId::CodeScan, fault)
                })
            }
            _ => None,
        });

        let mut allowance = DerivedRights::of(&case, &self.settings, trust);
        if let Some(push) = &allowance.starved_push {
            let why = "needs credentials or the right to upload, and other code in the command, or a git hook, could misuse them";
            let finding = Finding {
                instead: Some("run it as a command of its own".to_owned()),
                ..Finding::new(Verdict::Sabar, RuleId::PushBesideCode, why)
            };
            findings.push(case.worded(finding, &Effect { detail: None, ..push.clone() }));
        }
        let others: Vec<Finding> =
            case.evidence.objections.iter().filter(|other| !findings.contains(other)).cloned().collect();
        findings.extend(others);
        let (floors, stop_cause) = floors::check_all(&case, &mut findings);
        // No approval can lend a caller authority.
        let is_grantable = !findings.iter().any(|finding| finding.rule == RuleId::Floor(11));
        if findings.iter().any(|finding| finding.verdict.decision() == Decision::Hold) {
            // If this runs at all, a person has seen the whole of it.
            allowance = DerivedRights::of(&case, &self.settings, trust.max(Trust::Vouched));
            unopened_servers.clear();
        }

        let unremarkable = if case.effects.iter().any(|effect| effect.kind == EffectKind::Push) {
            "it adds to a remote or a service, and loses nothing there"
        } else if matches!(case.action.operation, Operation::Ask(_)) {
            "it asks a model, and no rule objects to what is asked"
        } else if matches!(case.action.operation, Operation::Plan { .. }) {
            "no step of it needs a person"
        } else if matches!(case.action.operation, Operation::Order(_)) {
            "it goes to a worker, where it is judged again"
        } else if case.effects.iter().any(|effect| effect.kind == EffectKind::Refund) {
            "it is a refund within the ceiling"
        } else if matches!(case.action.operation, Operation::Business(_) | Operation::Call(_) | Operation::Words { .. })
            && !allowance.rights.write_project
        {
            "it only reads"
        } else if allowance.rights.write_project {
            "it is ordinary work in the project"
        } else {
            "it changes nothing in the project"
        };
        let reversibility = Reversibility::of(&case.effects, case.contained);
        let mut ruling = Ruling { floors, reversibility, ..Ruling::new(findings, case.effects, unremarkable) };
        if self.settings.unattended && ruling.decision == Decision::Hold {
            let reason = format!("{}; with the unattended preset there is nobody to ask", ruling.reason);
            ruling = ruling.with(Finding::new(Verdict::Void, RuleId::PresetUnattended, reason));
        }
        let project = case.project.map(Path::to_owned);
        let needs_two = self.settings.always_needs_two
            || ruling.findings.iter().any(|finding| finding.rule == RuleId::CommandsTwoApprovers);
        Judgement {
            needs_two,
            stop_cause,
            unopened_servers,
            ruling,
            rights: allowance.rights,
            withheld: allowance.withheld,
            project,
            policy: is_grantable.then(|| self.digest_with(case.agent_rules)),
        }
    }

    /// Also says whether the user's own policy allows the effect. That lifts the default rules, and nothing else.
    fn rule_on(&self, effect: &Effect, case: &PolicyInput<'_>) -> (Vec<Finding>, bool) {
        if let Some(catastrophe) = effect.standing_catastrophe(case.contained) {
            let instead = match effect.part.contains('$') && effect.kind.changes_files() {
                true => "an unset variable counts as empty here; write ${NAME:?}, or name the path",
                false => "name only what must change, or have a person do it outside aforge",
            };
            let finding = Finding::new(Verdict::Void, RuleId::Catastrophe(catastrophe), catastrophe.consequence());
            return (vec![Finding { instead: Some(instead.to_owned()), ..finding }], false);
        }
        let strict = self.settings.strict;
        let question = CedarRequest {
            effect,
            actor: &case.action.actor,
            project: case.project,
            contained: case.contained,
            strict,
        };
        let (mut findings, mut is_allowed) =
            (self.listed_findings(effect), self.lists_as_allowed(effect, case.agent_rules));
        findings.extend(agent_rules::objection(case, effect));
        if let Some(finding) = self.settings.server_finding(case.action, effect) {
            is_allowed |= finding.verdict == Verdict::Seal;
            findings.push(finding);
        }
        for (rules, is_trusted) in &self.added {
            let answer = rules.ask(&question);
            is_allowed |= answer.permitted && *is_trusted;
            findings.extend(answer.findings);
            let ask_about =
                |target| rules.ask(&CedarRequest { effect: &Effect { target, ..effect.clone() }, ..question }).findings;
            findings.extend(
                (case.contents)(effect)
                    .into_iter()
                    .map(ask_about)
                    .find(|found| !found.is_empty())
                    .into_iter()
                    .flatten(),
            );
        }
        let defaults = self.default_findings(&question);
        if is_allowed && defaults.iter().any(|finding| finding.verdict.decision() == Decision::Hold) {
            findings.push(Finding::new(Verdict::Seal, RuleId::PolicyAllow, "is allowed by your policy"));
        }
        let defaults = defaults.into_iter();
        // A loss stays PROVISIONAL, so that the person still hears how to undo it.
        let stands = |finding: &Finding| {
            !is_allowed || finding.verdict == Verdict::Provisional || effect.kind == EffectKind::Unparsed
        };
        findings.extend(defaults.filter(stands).map(|finding| match effect.detail.clone() {
            Some(detail) if !finding.rule.is_strict() => Finding { reason: detail, ..finding },
            _ => finding,
        }));
        (findings, is_allowed)
    }

    fn lists_as_allowed(&self, effect: &Effect, rules_of_agent: &[AgentRule]) -> bool {
        let settings = &self.settings;
        let is_writable = || settings.writable.iter().any(|path| Path::new(&effect.target).starts_with(path));
        let is_listed = || {
            effect.place != Place::Application
                && !effect.lacks_checkpoint
                && settings.hosts.iter().any(|host| host_matches(host, &effect.target))
        };
        // The policy itself is never changed without a person, whatever is allowed.
        let is_policy = effect.place == Place::Guarded
            && Path::new(&effect.target).iter().any(|name| name == "aforge.toml" || name == ".aforge");
        !is_policy
            && (settings.allow.iter().any(|pattern| effect.callers().any(|words| pattern.matches_whole(words)))
                || (effect.kind.changes_files() && effect.place == Place::Outside && is_writable())
                || (matches!(effect.kind, EffectKind::Send | EffectKind::Change) && is_listed())
                || (effect.kind == EffectKind::Destroy && is_loopback(&effect.target) && is_listed())
                || (effect.place != Place::Guarded && agent_rules::allows(rules_of_agent, effect)))
    }

    fn listed_findings(&self, effect: &Effect) -> Vec<Finding> {
        let (settings, mut findings) = (&self.settings, Vec::new());
        if let Some(words) = effect.callers().next().filter(|_| effect.kind == EffectKind::Invoke) {
            for (list, verdict, rule) in [
                (&settings.deny, Verdict::Void, RuleId::CommandsDeny),
                (&settings.hold, Verdict::Hold, RuleId::CommandsHold),
                (&settings.needs_two, Verdict::Hold, RuleId::CommandsTwoApprovers),
            ] {
                let matching = list.iter().find(|pattern| pattern.matches_within(words));
                findings.extend(matching.map(|pattern| {
                    Finding::new(verdict, rule.clone(), format!("matches \"{}\" in the policy's {rule}", pattern.text))
                }));
            }
        }
        let is_protected = |branch: &&String| {
            let matches = |pattern: &String| wildcard(&pattern.to_lowercase(), &branch.to_lowercase());
            settings.protected.iter().any(|pattern| *branch == "*" || matches(pattern))
        };
        if let Some(branch) = effect.branches.iter().find(is_protected).filter(|_| effect.kind != EffectKind::Fetch) {
            let why = if branch == "*" {
                "may push to a protected branch".to_owned()
            } else {
                format!("pushes to {branch}, which is protected")
            };
            let instead = Some("push to another branch and open a pull request".to_owned());
            findings.push(Finding { instead, ..Finding::new(Verdict::Hold888, RuleId::GitProtected, why) });
        }
        findings.extend(settings.ceilings.objection(effect));
        findings
    }

    fn over_the_deletion_ceiling(&self, case: &PolicyInput<'_>) -> Option<Finding> {
        let max = self.settings.max_files_deleted?;
        let deletions =
            || case.effects.iter().filter(|effect| effect.kind == EffectKind::Delete && effect.place == Place::Project);
        let total: u64 = deletions().filter_map(|effect| effect.files).sum();
        let (effect, why) = match deletions().find(|effect| effect.files.is_none()) {
            _ if total > max.into() => (
                deletions().max_by_key(|effect| effect.files)?,
                format!("brings the files deleted to {total}, over the ceiling of {max}"),
            ),
            uncounted => {
                (uncounted?, format!("deletes files that cannot be counted beforehand, and the ceiling is {max}"))
            }
        };
        Some(case.worded(Finding::new(Verdict::Hold, RuleId::CeilingFilesDeleted, why), effect))
    }
}

impl PolicyInput<'_> {
    /// A session that is thrashing may still read and undo, and each of those that goes well raises its vitality.
    fn thrashing(&self) -> Option<Finding> {
        let is_work = matches!(
            self.action.operation,
            Operation::Shell { .. } | Operation::Program { .. } | Operation::Tool { .. } | Operation::Call(_)
        );
        let reason = self.evidence.conduct.vitality.thrashing()?;
        let instead = Some("stop, and tell the user what keeps going wrong".to_owned());
        (is_work && Capability::needed_for(&self.effects) > Capability::Read)
            .then(|| Finding { instead, ..Finding::new(Verdict::Hold, RuleId::Vitality, reason) })
    }

    /// Makes a rule's words into a sentence about one part of the command.
    fn worded(&self, finding: Finding, effect: &Effect) -> Finding {
        let mut target = self.short(&effect.target);
        if let Some(files) = effect.files.filter(|files| *files > 1) {
            target += &format!(" ({files} files)");
        }
        let origin = effect.origin.as_ref().map(|origin| format!(", in {origin},")).unwrap_or_default();
        Finding {
            reason: format!("`{}`{origin} {}", effect.part, finding.reason.replace("{target}", &target)),
            part: Some(effect.part.clone()),
            effect: Some(effect.to_string()),
            instead: effect.instead.clone().or(finding.instead),
            ..finding
        }
    }

    /// A path as a person would write it.
    pub(crate) fn short(&self, target: &str) -> String {
        let beneath =
            |folder: &Path| Path::new(target).strip_prefix(folder).ok()?.to_str().filter(|rest| !rest.is_empty());
        match (self.project.and_then(beneath), beneath(self.home)) {
            (Some("…"), _) => "files in the project".to_owned(),
            (Some(rest), _) => rest.to_owned(),
            (None, Some(rest)) => format!("~/{rest}"),
            (None, None) => target.to_owned(),
        }
    }
}
