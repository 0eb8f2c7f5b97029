//! The tools and the verbs by name, with their schemas, and the older names that lead to them.

use aforge_core::Band;
use aforge_judge::FLOORS;
use aforge_tools::{Call, Schema, Tool, parse, schema_of};
use serde_json::{Value, json};

use crate::keys::SessionArguments;
use crate::reply::merged;
use crate::{ApiError, Role, Server, verbs};

/// A name that clients can call.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub name: &'static str,
    pub description: &'static str,
    pub needs_forge: bool,
    pub is_read_only: bool,
    pub work: Work,
    arguments: fn() -> Schema,
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Init,
    Judge,
    Route,
    Verb(fn(&mut Call, &Value) -> Result<Value, ApiError>),
    Tool(Tool),
}

const VERBS: [Entry; 8] = [
    Entry::verb("arif_init", "Open a session, and learn your authority band.", Work::Init, schema_of::<verbs::InitArguments>).reading(),
    Entry::tool(Tool::OBSERVE),
    Entry::verb(
        "arif_think",
        "Work out what an action would do and risk; or have a model reason, plan, critique or compose. Nothing is run.",
        Work::Verb(|call, arguments| verbs::think(call, parse(arguments)?)),
        schema_of::<verbs::ThinkArguments>,
    )
    .reading(),
    Entry::verb(
        "arif_route",
        "Find the federated tools that fit a request in words, best first, each with the reason; or also plan with them, and have the plan judged.",
        Work::Route,
        schema_of::<verbs::RouteArguments>,
    ),
    Entry::tool(Tool::MEMORY),
    Entry::verb(
        "arif_judge",
        "Have a command, a file write, a plan, a business action or a request in words judged. With SEAL comes a judge_state_hash for arif_forge.",
        Work::Judge,
        schema_of::<verbs::JudgeArguments>,
    ),
    Entry::verb(
        "arif_forge",
        "Carry out exactly the action that a judge_state_hash was given for, contained and undoable; or run a plan, a build, an audit, a deployment or isolated code.",
        Work::Verb(|call, arguments| verbs::forge(call, parse(arguments)?)),
        schema_of::<verbs::ForgeArguments>,
    )
    .on_forge(),
    Entry::verb(
        "arif_seal",
        "Put a payload on the signed ledger, or verify and read the ledger.",
        Work::Verb(|call, arguments| verbs::seal(call, parse(arguments)?)),
        schema_of::<verbs::SealArguments>,
    ),
];

fn entries() -> impl Iterator<Item = Entry> {
    VERBS.into_iter().chain(Tool::PLAIN.into_iter().map(Entry::tool))
}

/// The older name, its verb, and a mode. With `=` the mode is fixed, and otherwise it is the default.
const ALIASES: [(&str, &str, &str); 25] = [
    ("arif_session_init", "arif_init", "init"),
    ("arif_sense_observe", "arif_observe", "search"),
    ("arif_evidence_fetch", "arif_observe", "fetch"),
    ("arif_mind_reason", "arif_think", "reason"),
    ("arif_kernel_route", "arif_route", "route"),
    ("arif_reply_compose", "arif_think", "=compose"),
    ("arif_memory_recall", "arif_memory", "recall"),
    ("arif_heart_critique", "arif_think", "=critique"),
    ("arif_gateway_connect", "arif_route", "route"),
    ("arif_ops_measure", "arif_observe", "=vitals"),
    ("arif_judge_deliberate", "arif_judge", "judge"),
    ("arif_forge_execute", "arif_forge", "engineer"),
    ("arif_vault_seal", "arif_seal", "seal"),
    ("init_anchor", "arif_init", "init"),
    ("architect_registry", "arif_init", "=preflight"),
    ("physics_reality", "arif_observe", "search"),
    ("agi_mind", "arif_think", "reason"),
    ("arifOS_kernel", "arif_route", "conduct"),
    ("asi_heart", "arif_think", "=critique"),
    ("math_estimator", "arif_observe", "=entropy_dS"),
    ("apex_soul", "arif_judge", "=judge"),
    ("apex_judge", "arif_judge", "=judge"),
    ("vault_ledger", "arif_seal", "seal"),
    ("engineering_memory", "arif_memory", "recall"),
    ("code_engine", "arif_forge", "=code"),
];

const CANDIDATE_NAMES: [&str; 6] = ["candidate", "subject", "proposal", "action", "task", "plan_id"];
/// The number that arifOS gives each verb's stage.
const STAGES: [(&str, &str); 8] = [
    ("arif_init", "000"),
    ("arif_observe", "111"),
    ("arif_think", "333"),
    ("arif_route", "444"),
    ("arif_memory", "555"),
    ("arif_forge", "777"),
    ("arif_judge", "888"),
    ("arif_seal", "999"),
];

impl Entry {
    const fn tool(tool: Tool) -> Self {
        let Tool { name, description, needs_forge, is_read_only, schema, .. } = tool;
        Self { name, description, needs_forge, is_read_only, work: Work::Tool(tool), arguments: schema }
    }

    const fn verb(name: &'static str, description: &'static str, work: Work, arguments: fn() -> Schema) -> Self {
        Self { name, description, needs_forge: false, is_read_only: false, work, arguments }
    }

    const fn reading(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    const fn on_forge(self) -> Self {
        Self { needs_forge: true, ..self }
    }

    pub(crate) fn is_served_by(&self, role: Role) -> bool {
        match role {
            Role::All | Role::Forge => true,
            Role::Judge => !self.needs_forge,
            Role::Mind => ["arif_init", "arif_think"].contains(&self.name),
            Role::Memory => ["arif_init", "arif_memory"].contains(&self.name),
        }
    }

    fn is_verb(&self) -> bool {
        self.name.starts_with("arif_")
    }

    /// Returns the least band in which a caller can do what the tool is for.
    fn band(&self) -> Band {
        match self.name {
            "arif_seal" => Band::Full,
            _ if self.needs_forge && !self.is_read_only => Band::LimitedMutate,
            _ => Band::ObserveOnly,
        }
    }

    pub(crate) fn schema(&self) -> Schema {
        let (mut schema, session) = ((self.arguments)(), schema_of::<SessionArguments>().remove("properties"));
        if let (true, Some(Value::Object(own)), Some(Value::Object(session))) =
            (self.is_verb(), schema.get_mut("properties"), session)
        {
            own.extend(session);
        }
        schema
    }
}

pub(crate) fn is_verb_or_alias(name: &str) -> bool {
    name.starts_with("arif_") || ALIASES.iter().any(|(alias, ..)| *alias == name)
}

pub(crate) fn has(name: &str) -> bool {
    entries().any(|tool| tool.name == name) || ALIASES.iter().any(|(alias, ..)| *alias == name)
}

/// For an older name, also sets the mode.
pub(crate) fn find(name: &str, arguments: &mut Value) -> Result<Entry, ApiError> {
    let alias = ALIASES.iter().find(|(alias, ..)| *alias == name);
    if let (Some((.., mode)), Some(fields)) = (alias, arguments.as_object_mut()) {
        let given = fields
            .remove("operation")
            .or(fields.remove("mode"))
            .filter(|given| !given.is_null() && !mode.starts_with('='));
        fields.insert("mode".to_owned(), given.unwrap_or(mode.trim_start_matches('=').into()));
        if name.starts_with("apex_") {
            fields.entry("verbosity").or_insert("full".into());
            // The oldest judge takes its action under `evidence`.
            let has_candidate = CANDIDATE_NAMES.iter().any(|name| fields.contains_key(*name));
            if !has_candidate && let Some(evidence) = fields.remove("evidence") {
                fields.insert("candidate".to_owned(), evidence);
            }
        }
    }
    let name = alias.map_or(name, |(_, verb, _)| verb);
    let unknown = || {
        ApiError::NotFound(format!(
            "there is no tool {:?}; list the tools to see their names",
            name.chars().take(100).collect::<String>()
        ))
    };
    entries().find(|tool| tool.name == name).ok_or_else(unknown)
}

impl Server {
    /// Each with the name that it is listed under.
    pub(crate) fn listed_tools(&self) -> Vec<(&'static str, Entry)> {
        let tools = || entries().filter(|tool| tool.is_served_by(self.role));
        let aliases = ALIASES.iter().filter(|_| self.lists_aliases);
        let aliases = aliases.filter_map(|(alias, verb, _)| Some((*alias, tools().find(|tool| tool.name == *verb)?)));
        tools().map(|tool| (tool.name, tool)).chain(aliases).collect()
    }

    /// Adds the fields of arifOS's registry. No tool declares the form of its answer.
    pub(crate) fn registered_tools(&self) -> Vec<Value> {
        let registered = |((_, tool), described): ((&str, Entry), Value)| {
            let stage = STAGES.iter().find(|(verb, _)| *verb == tool.name).map(|(_, stage)| stage);
            let is_judged = !["arif_init", "arif_seal", "ticket_status"].contains(&tool.name);
            let floors: Vec<String> =
                (1..=FLOORS.len()).filter(|_| is_judged).map(|number| format!("F{number}")).collect();
            merged(
                described,
                json!({"band": tool.band(), "stage": stage, "constitutional_constraints": floors, "output_schema": null}),
            )
        };
        self.listed_tools().into_iter().zip(self.described_tools()).map(registered).collect()
    }

    pub(crate) fn described_tools(&self) -> Vec<Value> {
        let described = |(name, tool): (&str, Entry)| json!({"name": name, "description": tool.description, "input_schema": tool.schema()});
        self.listed_tools().into_iter().map(described).collect()
    }
}
