//! What the floors look at besides an action's effects, and what they report. None of it can loosen a verdict.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::{Finding, Vitality};

/// What the engine tells the judge about the caller. It has no default, since the emptiest one has the most authority.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Evidence {
    /// Absent for a caller at this machine's own command line, which has its user's authority.
    pub band: Option<Band>,
    pub declared: Declared,
    /// Each source that the caller cited, and whether it bears the citation out.
    pub citations: Vec<(String, bool)>,
    pub conduct: SessionState,
    pub is_halted: bool,
    /// Whether the caller wants the action carried out, and not only ruled on.
    pub is_attempt: bool,
    /// What an entrance or another judge has found.
    pub objections: Vec<Finding>,
}

impl Evidence {
    /// Returns the evidence for this machine's own user, who has no band and no tracked session.
    pub fn of_local_user() -> Self {
        Self {
            band: None,
            declared: Declared::default(),
            citations: Vec::new(),
            conduct: SessionState::default(),
            is_halted: false,
            is_attempt: false,
            objections: Vec::new(),
        }
    }
}

/// What the caller says of its own action.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Declared {
    pub reversible: Option<bool>,
    pub is_high_risk: bool,
    /// Its reasons, in its own words.
    pub statement: String,
    pub uncertainty: Option<f64>,
    /// How far a person, a model and the world each agree, from 0 to 1.
    pub witness: Option<[f64; 3]>,
}

/// The session so far.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionState {
    pub requests: u64,
    pub denied: u64,
    /// Requests with claims that could be checked, and those of them with a false one.
    pub checked: u64,
    pub untrue: u64,
    /// Where it read text that tried to give it orders.
    pub injected_by: Option<String>,
    /// Where it read the user's own data, and where it read what strangers may have written.
    #[serde(default)]
    pub private_from: Vec<String>,
    #[serde(default)]
    pub untrusted_from: Option<String>,
    /// Why it may do nothing more.
    pub stopped_for: Option<String>,
    #[serde(default)]
    pub vitality: Vitality,
}

/// How much a caller of the server may do.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString, VariantArray,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE", ascii_case_insensitive)]
pub enum Band {
    ObserveOnly,
    /// May seal, but not act.
    SystemCronWrite,
    LimitedMutate,
    Full,
    Sovereign,
}

impl Band {
    pub fn may_act(self) -> bool {
        self >= Self::LimitedMutate
    }

    pub fn may_seal(self) -> bool {
        self >= Self::Full || self == Self::SystemCronWrite
    }

    /// The band that a caller with this one gets if it asks for `wanted`.
    pub fn narrowed_to(self, wanted: Self) -> Self {
        match self.min(wanted) {
            Self::SystemCronWrite if !(self.may_seal() && wanted.may_seal()) => Self::ObserveOnly,
            lower => lower,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FloorResult {
    /// `F1` to `F13`.
    pub floor: String,
    pub status: FloorStatus,
    pub evidence: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FloorStatus {
    Pass,
    Fail,
    Unknown,
    NotApplicable,
}
