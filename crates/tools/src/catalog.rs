//! aforge's own tools by name, with their schemas.

use serde_json::Value;

use crate::{Call, Schema, ToolError, ToolReply, files, finding, history, memory, observe, parse, schema_of, shell};

/// The tools that the chat agent and code mode may call.
pub(crate) const WORKING_TOOLS: [&str; 8] =
    ["shell", "read", "write", "edit", "glob", "search", "arif_memory", "arif_observe"];

/// One of aforge's own tools.
#[derive(Clone, Copy)]
pub struct Tool {
    pub name: &'static str,
    pub description: &'static str,
    /// Whether it needs the project's files, which a judge alone does not serve.
    pub needs_forge: bool,
    pub is_read_only: bool,
    /// Returns the schema of its arguments.
    pub schema: fn() -> Schema,
    work: fn(&mut Call, &Value) -> Result<ToolReply, ToolError>,
}

macro_rules! tool {
    ($name:literal, $work:path, $arguments:ty, $description:literal) => {
        Tool {
            name: $name,
            description: $description,
            needs_forge: true,
            is_read_only: false,
            schema: schema_of::<$arguments>,
            work: |call, arguments| $work(call, parse(arguments)?),
        }
    };
}

impl Tool {
    /// Searches, fetches and measures.
    pub const OBSERVE: Self = tool!(
        "arif_observe",
        observe::observe,
        observe::ObserveArguments,
        "Search the project or the web, fetch a URL and keep it as evidence, or read the machine's vitals."
    )
    .reading();

    /// Remembers and recalls.
    pub const MEMORY: Self = tool!(
        "arif_memory",
        memory::memory,
        memory::MemoryArguments,
        "Remember things across sessions, recall them by words and meaning, and correct or forget them."
    )
    .without_forge();

    /// The tools for ordinary clients, in the order in which they are listed.
    pub const PLAIN: [Self; 9] = [
        tool!(
            "shell",
            shell::shell,
            shell::ShellArguments,
            "Run a bash command in the project: judged, sandboxed, undoable and recorded."
        ),
        tool!("read", files::read, files::ReadArguments, "Read a text file in the project.").reading(),
        tool!(
            "write",
            files::write,
            files::WriteArguments,
            "Create or replace a file in the project. It can be undone."
        ),
        tool!("edit", files::edit, files::EditArguments, "Replace text in a file in the project. It can be undone."),
        tool!(
            "glob",
            finding::glob,
            finding::GlobArguments,
            "List the project's files that match a pattern such as src/**/*.rs."
        )
        .reading(),
        tool!(
            "search",
            finding::search,
            finding::SearchArguments,
            "Find the lines in the project's files that match a regular expression."
        )
        .reading(),
        tool!("diff", history::diff, history::RunArguments, "Show what a run changed.").reading(),
        tool!("undo", history::undo, history::RunArguments, "Put back what a run changed."),
        tool!(
            "ticket_status",
            history::ticket_status,
            history::TicketArguments,
            "Learn whether a person has answered a hold."
        )
        .reading()
        .without_forge(),
    ];

    /// Finds one of aforge's own tools. No federated server can take over one of their names.
    pub fn named(name: &str) -> Option<Self> {
        Self::PLAIN.into_iter().chain([Self::OBSERVE, Self::MEMORY]).find(|tool| tool.name == name)
    }

    /// Reads the arguments, and does the tool's work.
    pub fn call(&self, call: &mut Call, arguments: &Value) -> Result<ToolReply, ToolError> {
        (self.work)(call, arguments)
    }

    const fn reading(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    const fn without_forge(self) -> Self {
        Self { needs_forge: false, ..self }
    }
}
