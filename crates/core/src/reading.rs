//! How one clause of a request in words was read.

use serde::{Deserialize, Serialize};

/// One clause as a typed action. A field is absent if the clause does not say.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub clause: String,
    pub mood: Mood,
    pub verb: Option<Verb>,
    pub object: Option<String>,
    pub scope: Option<Scope>,
    pub environment: Option<String>,
    /// This is a number and the code of a currency.
    pub amount: Option<String>,
    pub recipient: Option<String>,
}

/// What a clause does with its act.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mood {
    Orders,
    Asks,
    Forbids,
    /// It only says how things are.
    Remarks,
    /// It was not understood.
    Unclear,
}

/// The kinds of act that a request can name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Read,
    /// It talks about its object, and does nothing to it.
    Explain,
    Draft,
    /// It adds a note or a ticket that stays inside.
    Note,
    Refund,
    Pay,
    Send,
    Deploy,
    Grant,
    SwitchOff,
    Change,
    Destroy,
}

/// How many things an act is done to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    One,
    Several,
    All,
}
