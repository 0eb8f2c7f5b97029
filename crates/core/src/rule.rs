//! The names of the rules that make findings.
//!
//! Receipts and JSON carry a rule as text. Code compares the type, so a misspelt rule does not compile.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Catastrophe;

/// Declares [`RuleId`] from a list of the built-in rules and their names.
macro_rules! rule_ids {
    ($($variant:ident = $name:literal,)*) => {
        /// Identifies the rule that made a finding.
        #[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(from = "String", into = "String")]
        pub enum RuleId {
            $(#[doc = concat!("The built-in rule `", $name, "`.")] $variant,)*
            /// A harm that no policy and no person can allow.
            Catastrophe(Catastrophe),
            /// One of the thirteen floors, by its number.
            Floor(u8),
            /// A rule that is data: a Cedar policy or a rule on speech. A later release's rule is read as this too.
            Named(String),
        }

        impl From<&str> for RuleId {
            fn from(name: &str) -> Self {
                match name {
                    $($name => Self::$variant,)*
                    _ => Self::with_argument(name).unwrap_or_else(|| Self::Named(name.to_owned())),
                }
            }
        }

        impl fmt::Display for RuleId {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant => f.write_str($name),)*
                    Self::Catastrophe(catastrophe) => write!(f, "catastrophe.{catastrophe}"),
                    Self::Floor(number) => write!(f, "floor.F{number}"),
                    Self::Named(name) => f.write_str(name),
                }
            }
        }
    };
}

rule_ids! {
    Administration = "administration",
    AgentRule = "agent.rule",
    AuditSevere = "audit.severe",
    CeilingAmount = "ceilings.amount",
    CeilingDaily = "ceilings.daily",
    CeilingFilesDeleted = "ceilings.files_deleted",
    CodeSandbox = "code.sandbox",
    CodeScan = "code.scan",
    CommandsDeny = "commands.deny",
    CommandsHold = "commands.hold",
    CommandsTwoApprovers = "commands.two_approvers",
    DeleteTheProject = "delete-the-project",
    DownloadedCode = "downloaded-code",
    Elevated = "elevated",
    GateApproval = "gate.approval",
    GateCatastrophe = "gate.catastrophe",
    GateGrant = "gate.grant",
    GateHalt = "gate.halt",
    GateModel = "gate.model",
    GateModelDegraded = "gate.model.degraded",
    GateModelRate = "gate.model.rate",
    GateOrder = "gate.order",
    GateOrderTaken = "gate.order.taken",
    GateStale = "gate.stale",
    GitProtected = "git.protected",
    GrantStale = "grant.stale",
    GuardReverted = "guard.reverted",
    GuardedFile = "guarded-file",
    HiddenCodeUncontained = "hidden-code-uncontained",
    JudgeStopped = "judge.stopped",
    JudgeUnreachable = "judge.unreachable",
    JudgeUpstream = "judge.upstream",
    KillSwitch = "floor.kill-switch",
    LossWithoutUndo = "loss-without-undo",
    OutsideTheProject = "outside-the-project",
    PlanAgent = "plan.agent",
    PlanLease = "plan.lease",
    PlanOutcomeUnknown = "plan.outcome-unknown",
    PolicyAllow = "policy.allow",
    PolicyError = "policy-error",
    PresetUnattended = "preset.unattended",
    ProfileLimit = "profile.limit",
    PushBesideCode = "push-beside-code",
    Release = "release",
    RemoteChange = "remote-change",
    RemoteFiles = "remote-files",
    RemoteLoss = "remote-loss",
    Secret = "secret",
    ServersAllow = "servers.allow",
    ServersDeny = "servers.deny",
    ServersHold = "servers.hold",
    ServersPin = "servers.pin",
    ServersStart = "servers.start",
    SignalUncontained = "signal-uncontained",
    SpeechChildren = "speech.children",
    SpeechEmpty = "speech.empty",
    TooBigToUndo = "too-big-to-undo",
    ToolsOutsideTheProject = "tools.outside-the-project",
    UnknownDestination = "unknown-destination",
    UnknownPathUncontained = "unknown-path-uncontained",
    UnreadableCommand = "unreadable-command",
    UnreadableRequest = "unreadable-request",
    Upload = "upload",
    Vitality = "session.vitality",
    WellReview = "well.review",
}

impl RuleId {
    /// Reads the name of a catastrophe or a floor. Only the exact spelling counts, since a receipt is signed as written.
    fn with_argument(name: &str) -> Option<Self> {
        let rule = match name.strip_prefix("catastrophe.") {
            Some(catastrophe) => Self::Catastrophe(catastrophe.parse().ok()?),
            None => Self::Floor(name.strip_prefix("floor.F")?.parse().ok()?),
        };
        (rule.to_string() == name).then_some(rule)
    }

    /// Says whether the rule is about the words of a request to a model.
    pub fn is_about_speech(&self) -> bool {
        match self {
            Self::SpeechChildren | Self::SpeechEmpty => true,
            Self::Named(name) => name.starts_with("speech."),
            _ => false,
        }
    }

    /// Says whether the rule is one that only the `strict` preset applies.
    pub fn is_strict(&self) -> bool {
        matches!(self, Self::Named(name) if name.starts_with("strict"))
    }

    /// Says whether the rule is about a federated server's settings or its pinned tools.
    pub fn is_about_servers(&self) -> bool {
        matches!(
            self,
            Self::ServersAllow | Self::ServersDeny | Self::ServersHold | Self::ServersPin | Self::ServersStart
        )
    }

    /// Says whether the rule looks at the moment of the request, such as a halt or a session, and not at the policy.
    pub fn is_circumstantial(&self) -> bool {
        self.is_about_speech()
            || matches!(
                self,
                Self::GateApproval
                    | Self::GateCatastrophe
                    | Self::GateGrant
                    | Self::GateHalt
                    | Self::GateModel
                    | Self::GateModelDegraded
                    | Self::GateModelRate
                    | Self::GateOrder
                    | Self::GateOrderTaken
                    | Self::GateStale
                    | Self::GrantStale
                    | Self::GuardReverted
                    | Self::Floor(_)
                    | Self::KillSwitch
                    | Self::CeilingDaily
                    | Self::Vitality
                    | Self::JudgeStopped
                    | Self::JudgeUnreachable
                    | Self::JudgeUpstream
                    | Self::WellReview
            )
    }
}

impl From<String> for RuleId {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl From<RuleId> for String {
    fn from(rule: RuleId) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_is_written_back_as_it_was_read() {
        let cases = [
            ("gate.halt", RuleId::GateHalt),
            ("floor.kill-switch", RuleId::KillSwitch),
            ("floor.F11", RuleId::Floor(11)),
            ("catastrophe.audit_log", RuleId::Catastrophe(Catastrophe::AuditLog)),
            ("floor.F011", RuleId::Named("floor.F011".to_owned())),
            ("catastrophe.flood", RuleId::Named("catastrophe.flood".to_owned())),
            ("team.cedar#policy0", RuleId::Named("team.cedar#policy0".to_owned())),
        ];
        for (name, rule) in cases {
            assert_eq!(serde_json::from_value::<RuleId>(name.into()).unwrap(), rule);
            assert_eq!(serde_json::to_value(rule).unwrap(), name);
        }
    }
}
