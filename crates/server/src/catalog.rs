//! The tools by name, with their schemas, and the older names that lead to them.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::call::{Call, parse};
use crate::callers::SessionArguments;
use crate::tools::{files, finding, history, shell};
use crate::{ApiError, Role, Server, verbs};

/// Those that the chat agent and code mode may call.
pub(crate) const WORKING_TOOLS: [&str; 8] =
    ["shell", "read", "write", "edit", "glob", "search", "arif_memory", "arif_observe"];

pub(crate) type Schema = Map<String, Value>;

#[derive(Clone, Copy)]
pub(crate) struct Tool {
    pub name: &'static str,
    pub description: &'static str,
    pub needs_forge: bool,
    pub is_read_only: bool,
    pub work: Work,
    arguments: fn() -> Schema,
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Judge,
    Route,
    Blocking(fn(&mut Call, &Value) -> Result<Value, ApiError>),
}

macro_rules! tool {
    ($name:literal, $work:path, $arguments:ty, $description:literal) => {
        Tool::new(
            $name,
            $description,
            Work::Blocking(|call, arguments| $work(call, parse(arguments)?)),
            schema_of::<$arguments>,
        )
    };
}

const TOOLS: [Tool; 17] = [
    tool!("arif_init", verbs::init, verbs::InitArguments, "Open a session, and learn your authority band.").reading(),
    tool!(
        "arif_observe",
        verbs::observe,
        verbs::ObserveArguments,
        "Search the project or the web, fetch a URL and keep it as evidence, or read the machine's vitals."
    )
    .reading()
    .on_forge(),
    tool!(
        "arif_think",
        verbs::think,
        verbs::ThinkArguments,
        "Work out what an action would do and risk; or have a model reason, plan, critique or compose. Nothing is run."
    )
    .reading(),
    Tool::new(
        "arif_route",
        "Find the federated tools that fit a request in words, best first, each with the reason.",
        Work::Route,
        schema_of::<verbs::RouteArguments>,
    ),
    tool!(
        "arif_memory",
        verbs::memory,
        verbs::MemoryArguments,
        "Remember things across sessions, recall them by words and meaning, and correct or forget them."
    ),
    Tool::new(
        "arif_judge",
        "Have a command, a file write or a business action judged. With SEAL comes a judge_state_hash for arif_forge.",
        Work::Judge,
        schema_of::<verbs::JudgeArguments>,
    ),
    tool!(
        "arif_forge",
        verbs::forge,
        verbs::ForgeArguments,
        "Carry out exactly the action that a judge_state_hash was given for, contained and undoable; or run a plan, a build, an audit, a deployment or isolated code."
    )
    .on_forge(),
    tool!(
        "arif_seal",
        verbs::seal,
        verbs::SealArguments,
        "Put a payload on the signed ledger, or verify and read the ledger."
    ),
    tool!(
        "shell",
        shell::shell,
        shell::ShellArguments,
        "Run a bash command in the project: judged, sandboxed, undoable and recorded."
    )
    .on_forge(),
    tool!("read", files::read, files::ReadArguments, "Read a text file in the project.").reading().on_forge(),
    tool!("write", files::write, files::WriteArguments, "Create or replace a file in the project. It can be undone.")
        .on_forge(),
    tool!("edit", files::edit, files::EditArguments, "Replace text in a file in the project. It can be undone.")
        .on_forge(),
    tool!(
        "glob",
        finding::glob,
        finding::GlobArguments,
        "List the project's files that match a pattern such as src/**/*.rs."
    )
    .reading()
    .on_forge(),
    tool!(
        "search",
        finding::search,
        finding::SearchArguments,
        "Find the lines in the project's files that match a regular expression."
    )
    .reading()
    .on_forge(),
    tool!("diff", history::diff, history::RunArguments, "Show what a run changed.").reading().on_forge(),
    tool!("undo", history::undo, history::RunArguments, "Put back what a run changed.").on_forge(),
    tool!(
        "ticket_status",
        history::ticket_status,
        history::TicketArguments,
        "Learn whether a person has answered a hold."
    )
    .reading(),
];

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
    ("arifOS_kernel", "arif_route", "route"),
    ("asi_heart", "arif_think", "=critique"),
    ("math_estimator", "arif_observe", "=entropy_dS"),
    ("apex_soul", "arif_judge", "=judge"),
    ("apex_judge", "arif_judge", "=judge"),
    ("vault_ledger", "arif_seal", "seal"),
    ("engineering_memory", "arif_memory", "recall"),
    ("code_engine", "arif_forge", "=code"),
];

/// Several clients cannot follow a reference, so there are none.
pub(crate) fn schema_of<T: JsonSchema>() -> Schema {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
    let mut schema = settings.into_generator().into_root_schema_for::<T>().as_object().cloned().unwrap_or_default();
    schema.remove("title");
    schema
}

impl Tool {
    const fn new(name: &'static str, description: &'static str, work: Work, arguments: fn() -> Schema) -> Self {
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

    pub(crate) fn own_schema(&self) -> Schema {
        (self.arguments)()
    }

    fn is_verb(&self) -> bool {
        self.name.starts_with("arif_")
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
    TOOLS.iter().any(|tool| tool.name == name) || ALIASES.iter().any(|(alias, ..)| *alias == name)
}

/// For an older name, also sets the mode.
pub(crate) fn find(name: &str, arguments: &mut Value) -> Result<Tool, ApiError> {
    let alias = ALIASES.iter().find(|(alias, ..)| *alias == name);
    if let (Some((.., mode)), Some(fields)) = (alias, arguments.as_object_mut()) {
        let given = fields
            .remove("operation")
            .or(fields.remove("mode"))
            .filter(|given| !given.is_null() && !mode.starts_with('='));
        fields.insert("mode".to_owned(), given.unwrap_or(mode.trim_start_matches('=').into()));
    }
    let name = alias.map_or(name, |(_, verb, _)| verb);
    let unknown = || {
        ApiError::NotFound(format!(
            "there is no tool {:?}; list the tools to see their names",
            name.chars().take(100).collect::<String>()
        ))
    };
    TOOLS.into_iter().find(|tool| tool.name == name).ok_or_else(unknown)
}

impl Server {
    /// Each with the name that it is listed under.
    pub(crate) fn listed_tools(&self) -> Vec<(&'static str, Tool)> {
        let tools = || TOOLS.into_iter().filter(|tool| tool.is_served_by(self.role));
        let aliases = ALIASES.iter().filter(|_| self.lists_aliases);
        let aliases = aliases.filter_map(|(alias, verb, _)| Some((*alias, tools().find(|tool| tool.name == *verb)?)));
        tools().map(|tool| (tool.name, tool)).chain(aliases).collect()
    }

    pub(crate) fn described_tools(&self) -> Vec<Value> {
        let described = |(name, tool): (&str, Tool)| json!({"name": name, "description": tool.description, "input_schema": tool.schema()});
        self.listed_tools().into_iter().map(described).collect()
    }
}
