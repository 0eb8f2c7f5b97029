//! What the vault records. Receipts keep provenance, not copies: digests of output, and commands with secrets masked.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::secrets::masker_for;
use crate::{Action, Actor, Band, Digest, EncodeError, FloorStatus, Grant, Outcome, Ruling, mask_secrets};

/// A glob can yield thousands of effects. A record keeps this many, and the grant's subject covers them all.
const RECORDED_ITEMS: usize = 200;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub id: String,
    pub time: Timestamp,
    /// The laptop or worker that had a team's server record it, by the name of its key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member: Option<String>,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Event {
    /// Durable before anything runs. Its id is the id of the run.
    Intent {
        #[serde(flatten)]
        request: RecordedRequest,
        gate: Vec<LayerResult>,
        grant: Box<Grant>,
        tier: Tier,
        ticket: Option<String>,
        /// In place of a ticket, the run that began the approved plan which covers it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        plan: Option<String>,
        /// On a worker, the run that ordered it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        order: Option<String>,
    },
    Outcome {
        run: String,
        #[serde(flatten)]
        outcome: Outcome,
    },
    /// The judge was asked, and nothing was run.
    Decision {
        #[serde(flatten)]
        request: RecordedRequest,
        grant: Option<Box<Grant>>,
        /// The approval that it rests on.
        ticket: Option<String>,
    },
    /// A caller put something of its own on the record.
    Seal {
        actor: Actor,
        session: Option<String>,
        purpose: String,
        payload: Digest,
        /// The start of the payload, with secrets masked.
        summary: String,
        decision: Option<String>,
    },
    /// With no band, the actor's key was withdrawn.
    Actor {
        name: String,
        band: Option<Band>,
        /// The digest of its key, where servers share the ledger and learn of keys from it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        key: Option<Digest>,
        by: String,
    },
    /// The last process that a run left behind has gone.
    JobEnded {
        run: String,
        #[serde(flatten)]
        outcome: Outcome,
    },
    Refusal {
        #[serde(flatten)]
        request: RecordedRequest,
        gate: Vec<LayerResult>,
        ticket: Option<String>,
    },
    /// Durable before a held command is tried where all that it writes is thrown away.
    Trial {
        #[serde(flatten)]
        request: RecordedRequest,
        gate: Vec<LayerResult>,
    },
    /// With `until`, the approval is a lease.
    Approve {
        ticket: String,
        by: String,
        until: Option<Timestamp>,
        /// Tells one person from another.
        #[serde(default)]
        approver: String,
        /// The grant's `subject`, or for a lease its `lease`.
        subject: Option<Digest>,
        /// Of what the person was shown.
        preview: Option<Digest>,
    },
    Revoke {
        ticket: String,
        by: String,
    },
    Deny {
        ticket: String,
        by: String,
    },
    Halt {
        by: String,
    },
    Resume {
        by: String,
    },
    /// These definitions of a server's tools are the ones that may be called. With nobody named, they were the first seen.
    Pin {
        server: String,
        tools: BTreeMap<String, Digest>,
        by: Option<String>,
    },
    /// With no digest, trust was taken back.
    Trust {
        project: PathBuf,
        policy: Option<Digest>,
        by: String,
    },
    /// The last entry that a key signs. It names the next.
    Retire {
        successor: String,
        by: String,
    },
    /// The first entry that a new key signs.
    Rotate {
        predecessor: String,
        by: String,
    },
    /// One line of one of upstream's vaults.
    Imported(Box<Foreign>),
    /// Closes the import of one file.
    Import {
        file: String,
        sha256: String,
        format: String,
        records: u64,
        breaks: u64,
        by: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Foreign {
    pub format: String,
    pub line: u64,
    /// Of the line as it was, without its ending.
    pub sha256: String,
    /// The line, with secrets masked.
    pub record: String,
    /// What the line says of itself.
    pub at: Option<String>,
    pub actor: Option<String>,
    pub session: Option<String>,
    pub verdict: Option<String>,
    pub summary: Option<String>,
    pub breaks: Vec<String>,
    /// Its fields that no hash covers.
    pub unprotected: Vec<String>,
}

impl Event {
    pub fn request(&self) -> Option<&RecordedRequest> {
        match self {
            Self::Intent { request, .. }
            | Self::Refusal { request, .. }
            | Self::Decision { request, .. }
            | Self::Trial { request, .. } => Some(request),
            _ => None,
        }
    }

    /// The ticket that it raises, answers or rests on.
    pub fn ticket(&self) -> Option<&str> {
        match self {
            Self::Intent { ticket, .. } | Self::Refusal { ticket, .. } | Self::Decision { ticket, .. } => {
                ticket.as_deref()
            }
            Self::Approve { ticket, .. } | Self::Deny { ticket, .. } | Self::Revoke { ticket, .. } => Some(ticket),
            _ => None,
        }
    }

    /// The run that began the plan whose approval it rests on.
    pub fn plan(&self) -> Option<&str> {
        if let Self::Intent { plan, .. } = self { plan.as_deref() } else { None }
    }

    /// The person who used one of their controls.
    pub fn by(&self) -> Option<&str> {
        match self {
            Self::Actor { by, .. }
            | Self::Approve { by, .. }
            | Self::Revoke { by, .. }
            | Self::Deny { by, .. }
            | Self::Halt { by }
            | Self::Resume { by }
            | Self::Trust { by, .. }
            | Self::Retire { by, .. }
            | Self::Rotate { by, .. }
            | Self::Import { by, .. } => Some(by),
            Self::Pin { by, .. } => by.as_deref(),
            _ => None,
        }
    }

    /// With the id of its run.
    pub fn outcome(&self) -> Option<(&str, &Outcome)> {
        match self {
            Self::Outcome { run, outcome } | Self::JobEnded { run, outcome } => Some((run, outcome)),
            _ => None,
        }
    }
}

/// An action and the ruling on it, in the form that is safe to keep and to show.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedRequest {
    pub command: String,
    pub cwd: PathBuf,
    pub project: Option<PathBuf>,
    pub actor: Actor,
    pub session: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_preview: bool,
    pub action: Digest,
    #[serde(flatten)]
    pub ruling: Ruling,
}

impl RecordedRequest {
    /// The folder, after the machine if that is one of a team's.
    pub fn place(&self) -> String {
        format!(
            "{}{}",
            self.machine.as_ref().map(|machine| format!("{machine}:")).unwrap_or_default(),
            self.cwd.display()
        )
    }

    pub fn new(action: &Action, project: Option<PathBuf>, ruling: &Ruling) -> Result<Self, EncodeError> {
        let mut ruling = ruling.clone();
        ruling.findings.truncate(RECORDED_ITEMS);
        ruling.effects.truncate(RECORDED_ITEMS);
        ruling.floors.retain(|floor| matches!(floor.status, FloorStatus::Fail | FloorStatus::Unknown));
        let floors = ruling.floors.iter_mut().map(|floor| &mut floor.evidence);
        let findings = ruling.findings.iter_mut().flat_map(|finding| {
            [Some(&mut finding.reason), finding.part.as_mut(), finding.effect.as_mut()].into_iter().flatten()
        });
        let effects = ruling.effects.iter_mut().flat_map(|effect| {
            let read = effect.reading.iter_mut().flat_map(|reading| {
                [Some(&mut reading.clause), reading.object.as_mut(), reading.recipient.as_mut()].into_iter().flatten()
            });
            [&mut effect.target, &mut effect.part].into_iter().chain(read)
        });
        let command = action.operation.command_line();
        let mask = masker_for(&command);
        // The command keeps every other use of the value, or a made-up secret could hide a word from an approver.
        for text in findings.chain(effects).chain(floors).chain([&mut ruling.reason]) {
            *text = mask(text);
        }
        Ok(Self {
            command: mask_secrets(&command),
            cwd: action.cwd.clone(),
            project,
            actor: action.actor.clone(),
            session: action.session.clone(),
            machine: action.machine.clone(),
            tool: action.operation.tool().map(str::to_owned),
            is_for_preview: action.is_for_preview,
            action: action.digest()?,
            ruling,
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Layer {
    Catastrophe,
    ModelCapability,
    Grant,
    Approval,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerStatus {
    Pass,
    Fail,
    NotApplicable,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerResult {
    pub layer: Layer,
    pub status: LayerStatus,
    pub evidence: String,
}

/// Strongest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Tier {
    Bubblewrap,
    Landlock,
    Uncontained,
}
