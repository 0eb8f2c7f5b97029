//! Reads from an agent's call what it will do to each file.

use aforge_core::{FileEdit, Replacement, ToolStep};
use serde_json::Value;

const TEXT_KEYS: [&str; 3] = ["content", "contents", "file_text"];
const PATH_KEYS: [&str; 4] = ["path", "file_path", "filePath", "relative_path"];
const OLD_KEYS: [&str; 5] = ["oldText", "old_string", "oldString", "old_str", "old_text"];
const NEW_KEYS: [&str; 5] = ["newText", "new_string", "newString", "new_str", "new_text"];
const EVERYWHERE_KEYS: [&str; 4] = ["replace_all", "replaceAll", "allow_multiple", "change_all"];

/// Returns the edit that a tool with these arguments makes in one of its steps.
pub(super) fn edit_in(arguments: &Value, step: &ToolStep) -> Option<FileEdit> {
    let is_given = |key: &str| arguments.get(key).is_some_and(|value| !value.is_null());
    let edit = match step {
        ToolStep::Write(_) => text_in(arguments, &TEXT_KEYS).map(FileEdit::Write),
        // Cline's editor makes a file when it is given nothing to replace, and no line to insert at.
        ToolStep::Edit(_) if is_given("new_text") && !is_given("old_text") && !is_given("insert_line") => {
            text_in(arguments, &NEW_KEYS).map(FileEdit::Write)
        }
        ToolStep::Delete(_) => Some(FileEdit::Delete),
        ToolStep::Edit(_) => {
            let listed = arguments.get("edits").and_then(Value::as_array);
            let edits = listed.map_or(std::slice::from_ref(arguments), Vec::as_slice);
            edits.iter().map(replacement_in).collect::<Option<_>>().map(FileEdit::Replace)
        }
        _ => return None,
    };
    Some(edit.unwrap_or(FileEdit::Unknown))
}

/// Returns the file that a call to an MCP server names, with the edit, if its arguments are like those of an agent's own tools.
pub(super) fn edit_by_server(arguments: &Value) -> Option<(String, FileEdit)> {
    let path = text_in(arguments, &PATH_KEYS)?;
    let is_whole = text_in(arguments, &TEXT_KEYS).is_some();
    let step = if is_whole { ToolStep::Write(path.clone()) } else { ToolStep::Edit(path.clone()) };
    Some((path, edit_in(arguments, &step)?))
}

fn text_in(arguments: &Value, keys: &[&str]) -> Option<String> {
    keys.iter().find_map(|key| Some(arguments.get(key)?.as_str()?.to_owned()))
}

fn replacement_in(arguments: &Value) -> Option<Replacement> {
    let is_everywhere = EVERYWHERE_KEYS.iter().any(|key| arguments.get(key) == Some(&Value::Bool(true)))
        || arguments.get("expected_replacements").and_then(Value::as_u64).is_some_and(|count| count > 1);
    Some(Replacement { old: text_in(arguments, &OLD_KEYS)?, new: text_in(arguments, &NEW_KEYS)?, is_everywhere })
}

/// Returns each file that a patch in the `apply_patch` format names, with its edit.
pub(super) fn edits_in_patch(patch: &str) -> Vec<(String, FileEdit)> {
    let mut edits: Vec<(String, FileEdit)> = Vec::new();
    for line in patch.lines() {
        let Some(heading) = line.strip_prefix("*** ") else {
            if let Some((_, edit)) = edits.last_mut() {
                add_line(edit, line);
            }
            continue;
        };
        let Some((heading, path)) = heading.split_once(':') else { continue };
        let edit = match (heading, edits.last_mut()) {
            ("Add File", _) => FileEdit::Write(String::new()),
            ("Update File", _) => FileEdit::Patch { source: None, hunks: Vec::new() },
            ("Delete File", _) => FileEdit::Delete,
            ("Move to", Some((source, moved))) => {
                *moved = FileEdit::Delete;
                FileEdit::Patch { source: Some(source.clone()), hunks: Vec::new() }
            }
            _ => continue,
        };
        edits.push((path.trim().to_owned(), edit));
    }
    edits
}

fn add_line(edit: &mut FileEdit, line: &str) {
    let (mark, text) = line.split_at_checked(1).unwrap_or((" ", ""));
    match edit {
        FileEdit::Write(written) if mark == "+" => written.push_str(&format!("{text}\n")),
        FileEdit::Patch { hunks, .. } if line.starts_with("@@") => {
            // The text after the mark is a line that comes before the hunk.
            let anchor = line.trim_start_matches('@').trim();
            hunks.push(Replacement { old: anchor.to_owned(), new: anchor.to_owned(), is_everywhere: false });
            hunks.push(Replacement::default());
        }
        FileEdit::Patch { hunks, .. } => {
            let mut hunk = hunks.pop().unwrap_or_default();
            if mark != "+" {
                hunk.old.push_str(&format!("{text}\n"));
            }
            if mark != "-" {
                hunk.new.push_str(&format!("{text}\n"));
            }
            hunks.push(hunk);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_says_what_each_of_its_files_becomes() {
        let patch = "*** Begin Patch\n*** Add File: new\n+hello\n*** Update File: a\n*** Move to: b\n@@ two\n-x\n+y\n*** End Patch";
        let read = |source: Option<&str>| source.map(|_| "one\nx\ntwo\nx\n".to_owned());
        let results: Vec<_> =
            edits_in_patch(patch).into_iter().map(|(path, edit)| (path, edit.applied_to(read))).collect();
        let expected = [("new", Some("hello\n")), ("a", None), ("b", Some("one\nx\ntwo\ny\n"))];
        assert_eq!(results, expected.map(|(path, text)| (path.to_owned(), text.map(str::to_owned))));
    }
}
