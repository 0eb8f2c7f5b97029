//! Reads a `candidate` or a `manifest` as an action, and the caller's labels as claims to be checked.

use std::collections::BTreeMap;

use aforge_core::{Business, Declared, Operation};
use aforge_engine::{ProjectContext, Request};
use aforge_tools::files::{self, WriteArguments};
use aforge_tools::{Caller, parse, text_of};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::ApiError;

const MAX_CITATIONS: usize = 32;
const KIND_FIELDS: [&str; 3] = ["action", "type", "kind"];
const PARTY_FIELDS: [&str; 4] = ["customer_id", "target", "account", "account_id"];
const COMMAND_KINDS: &[&str] = &["shell", "command", "run", "exec"];
const WRITE_KINDS: &[&str] = &["write", "write_file"];

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum TextOrObject {
    Text(String),
    Object(Map<String, Value>),
}

impl TextOrObject {
    pub(crate) fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Object(fields) => Value::Object(fields).to_string(),
        }
    }
}

pub(crate) enum Proposal {
    Command(Operation),
    Write(WriteArguments),
    /// The caller's own application carries it out, or nobody can.
    Theirs(Operation),
}

/// They can make a verdict worse, and never better.
#[derive(Default, Deserialize, JsonSchema)]
pub(crate) struct Labels {
    /// `reversible` or `irreversible`. It is checked against what the action does.
    reversibility_level: Option<String>,
    /// `high` or `critical` asks for a person.
    blast_radius: Option<String>,
    action_tier: Option<String>,
    action_class: Option<String>,
    stakes: Option<String>,
    /// Your reasons. As an object: `statement`, `citations` [{path, quote}], `witness` {human, ai, earth}, `uncertainty`.
    evidence: Option<TextOrObject>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Offered {
    statement: String,
    citations: Vec<Citation>,
    witness: Option<Witness>,
    #[serde(alias = "omega_0")]
    uncertainty: Option<f64>,
}

#[derive(Deserialize)]
struct Citation {
    path: String,
    #[serde(default)]
    quote: String,
}

#[derive(Deserialize)]
struct Witness {
    human: f64,
    ai: f64,
    earth: f64,
}

/// Drops a field that only says which shape this is.
fn without_kind(mut fields: Map<String, Value>, kinds: &[&str]) -> Map<String, Value> {
    fields.retain(|name, value| !(KIND_FIELDS.contains(&name.as_str()) && kinds.iter().any(|kind| value == kind)));
    fields
}

impl Proposal {
    pub(crate) fn read(
        given: Option<TextOrObject>,
        argument: &str,
        context: &ProjectContext,
    ) -> Result<Self, ApiError> {
        match given {
            Some(TextOrObject::Object(fields)) => Self::of_fields(fields),
            Some(TextOrObject::Text(text)) if !text.trim().is_empty() => match serde_json::from_str(&text) {
                Ok(fields) => Self::of_fields(fields),
                Err(_) if context.is_prose(&text) => Ok(Self::Theirs(Operation::Words { text })),
                Err(_) => Ok(Self::Command(Operation::Shell { script: text })),
            },
            _ => Err(ApiError::missing(argument)),
        }
    }

    /// No field is ever left out of what is judged.
    fn of_fields(mut fields: Map<String, Value>) -> Result<Self, ApiError> {
        fields.retain(|_, value| !value.is_null());
        if ["command", "argv"].iter().any(|name| fields.contains_key(*name)) {
            return match Vec::from_iter(without_kind(fields, COMMAND_KINDS).into_values()).as_slice() {
                [Value::String(script)] => Ok(Self::Command(Operation::Shell { script: script.clone() })),
                [argv @ Value::Array(_)] => Ok(Self::Command(Operation::Program { argv: parse(argv)? })),
                _ => Err(ApiError::Invalid(
                    "a command is one `command` or `argv`, and no other field; for a folder, begin it with `cd`"
                        .to_owned(),
                )),
            };
        } else if fields.contains_key("path") && fields.contains_key("content") {
            let fields = Some(without_kind(fields, WRITE_KINDS)).filter(|fields| fields.len() == 2);
            let fields = fields.ok_or(ApiError::Invalid(
                "a write is a `path` and its whole `content`, and no other field".to_owned(),
            ))?;
            return Ok(Self::Write(parse(&Value::Object(fields))?));
        }
        let Some(kind) = KIND_FIELDS.iter().find_map(|name| fields.remove(*name)).map(text_of) else {
            return Ok(Self::Theirs(Operation::Words { text: Value::Object(fields).to_string() }));
        };
        // Under any other name the party stays a detail too, so that an account is not taken for a customer.
        let party =
            fields.remove("customer").or_else(|| PARTY_FIELDS.iter().find_map(|name| fields.get(*name).cloned()));
        let [amount, currency] = ["amount", "currency"].map(|name| fields.remove(name).map(text_of));
        let (party, currency) = (party.map(text_of).unwrap_or_default(), currency.unwrap_or_default());
        let details: BTreeMap<_, _> = fields.into_iter().map(|(name, value)| (name, text_of(value))).collect();
        Ok(Self::Theirs(Operation::Business(Business { kind, party, amount, currency, details })))
    }

    pub(crate) fn operation(self, context: &ProjectContext) -> Result<Operation, ApiError> {
        match self {
            Self::Command(operation) | Self::Theirs(operation) => Ok(operation),
            Self::Write(write) => Ok(write.operation(context)?),
        }
    }
}

impl Labels {
    pub(crate) fn add_to(
        self,
        request: &mut Request,
        caller: &Caller,
        context: &ProjectContext,
    ) -> Result<(), ApiError> {
        let offered: Offered = match self.evidence {
            Some(TextOrObject::Object(fields)) => parse(&Value::Object(fields))?,
            Some(TextOrObject::Text(statement)) => Offered { statement, ..Offered::default() },
            None => Offered::default(),
        };
        if offered.citations.len() > MAX_CITATIONS {
            return Err(ApiError::Invalid(format!("give no more than {MAX_CITATIONS} citations")));
        } else if !offered.citations.is_empty() {
            caller.needs_to_look()?;
        }
        let actor = caller.principal().actor;
        let holds = |cited: &Citation| {
            files::shown_text(context, &actor, &cited.path).is_some_and(|text| text.contains(&cited.quote))
        };
        request.citations = offered.citations.iter().map(|cited| (cited.path.clone(), holds(cited))).collect();
        let is_among = |label: &Option<String>, words: &[&str]| {
            label.as_ref().is_some_and(|label| words.iter().any(|word| label.to_lowercase().contains(word)))
        };
        let is_lasting =
            [&self.reversibility_level, &self.action_class].iter().any(|label| is_among(label, &["irreversible"]));
        let risks = [&self.blast_radius, &self.action_tier, &self.action_class, &self.stakes];
        request.declared = Declared {
            reversible: if is_lasting {
                Some(false)
            } else {
                self.reversibility_level.filter(|label| label.trim().eq_ignore_ascii_case("reversible")).map(|_| true)
            },
            is_high_risk: risks
                .iter()
                .any(|label| is_among(label, &["high", "critical", "sovereign", "catastroph", "severe"])),
            statement: offered.statement,
            uncertainty: offered.uncertainty,
            witness: offered.witness.map(|Witness { human, ai, earth }| [human, ai, earth]),
        };
        Ok(())
    }
}
