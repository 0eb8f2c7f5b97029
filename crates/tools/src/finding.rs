//! The `glob` and `search` tools. They follow no symlink, and leave out what git ignores, what is secret and what a rule
//! forbids reading.

use std::path::{Path, PathBuf};

use aforge_core::ToolStep;
use aforge_engine::ProjectContext;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::call::Worked;
use crate::files::{FileStep, governed, shown_text};
use crate::walk::unignored_files;
use crate::{Call, ToolError, ToolReply};

const MAX_FOUND: usize = 1000;
const DEFAULT_MATCHES: usize = 200;
const MAX_LINE_LEN: usize = 500;

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct GlobArguments {
    pattern: String,
    /// The folder to look in.
    path: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct SearchArguments {
    pub pattern: String,
    /// The folder or file to look in.
    pub path: Option<String>,
    /// Only files that match this, such as *.rs.
    pub glob: Option<String>,
    #[serde(default)]
    pub ignore_case: bool,
    /// 200 unless given, and at most 1000.
    #[schemars(with = "Option<u16>")]
    #[serde(skip_serializing)]
    pub limit: Option<usize>,
}

pub(crate) fn glob(call: &mut Call, arguments: GlobArguments) -> Result<ToolReply, ToolError> {
    governed(
        call,
        FileStep { tool: "glob", step: ToolStep::List, path: arguments.path.as_deref().unwrap_or(".") },
        &arguments,
        |call, real, _| {
            let mut paths =
                files_under(&call.context, real, &arguments.pattern)?.map(|path| path.to_string_lossy().into_owned());
            let found: Vec<String> = paths.by_ref().take(MAX_FOUND).collect();
            Ok(Worked::facts(json!({"paths": found, "truncated": paths.next().is_some()})))
        },
    )
}

pub(crate) fn search(call: &mut Call, arguments: SearchArguments) -> Result<ToolReply, ToolError> {
    let pattern = regex::RegexBuilder::new(&arguments.pattern).case_insensitive(arguments.ignore_case).build();
    let pattern =
        pattern.map_err(|error| ToolError::Invalid(format!("`pattern` is not a regular expression: {error}")))?;
    let names = arguments.glob.as_ref().map_or("**".to_owned(), |glob| format!("**/{glob}"));
    governed(
        call,
        FileStep { tool: "search", step: ToolStep::List, path: arguments.path.as_deref().unwrap_or(".") },
        &arguments,
        |call, real, _| {
            let (max, mut found, mut shown) =
                (arguments.limit.unwrap_or(DEFAULT_MATCHES).min(MAX_FOUND), Vec::new(), String::new());
            let actor = call.caller.principal().actor;
            for path in files_under(&call.context, real, &names)? {
                let text =
                    shown_text(&call.context, &actor, &path).filter(|text| !text.contains('\0')).unwrap_or_default();
                for (number, line) in (1u64..).zip(text.lines()).filter(|(_, line)| pattern.is_match(line)) {
                    if found.len() == max {
                        return Ok(Worked::showing(
                            json!({"matches": found, "truncated": true}),
                            "a search of the project",
                            shown,
                        ));
                    }
                    let line: String = line.chars().take(MAX_LINE_LEN).collect();
                    shown.extend([line.as_str(), "\n"]);
                    found.push(json!({"path": path.to_string_lossy(), "line": number, "text": line}));
                }
            }
            Ok(Worked::showing(json!({"matches": found, "truncated": false}), "a search of the project", shown))
        },
    )
}

/// Relative to the server's folder, where they lie in it.
fn files_under(context: &ProjectContext, root: &Path, glob: &str) -> Result<impl Iterator<Item = PathBuf>, ToolError> {
    let glob = globset::GlobBuilder::new(glob.trim_start_matches("./")).literal_separator(true).build();
    let glob = glob.map_err(|error| ToolError::Invalid(error.to_string()))?.compile_matcher();
    if !root.exists() {
        return Err(ToolError::NotFound(format!("there is no {}", root.display())));
    }
    let wanted = unignored_files(context, root)
        .filter(move |path| !context.hides(path) && path.strip_prefix(root).is_ok_and(|rest| glob.is_match(rest)));
    Ok(wanted.map(|path| path.strip_prefix(&context.cwd).unwrap_or(&path).to_owned()))
}
