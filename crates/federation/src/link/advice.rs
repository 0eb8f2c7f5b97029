//! Says which setting would help a server that the sandbox seems to have stopped.

use std::path::Path;

const MAX_ERROR_LEN: usize = 2000;
const SANDBOX_SYMPTOMS: [&str; 11] = [
    ".lock",
    "read-only",
    "readonly",
    "erofs",
    "eacces",
    "eperm",
    "permission denied",
    "unable to open",
    "fetch failed",
    "proxy",
    "connect",
];

/// Returns advice for a server's error, given the paths that the server may already write.
pub(super) fn for_error(organ: &str, error: &str, writes: &[String]) -> Option<String> {
    let error: String = error.chars().take(MAX_ERROR_LEN).collect();
    let lower = error.to_lowercase();
    if !SANDBOX_SYMPTOMS.iter().any(|symptom| lower.contains(symptom)) {
        return None;
    }
    let start =
        format!("This server runs in aforge's sandbox. Under [servers.{organ}] in aforge.toml, a person can let it");
    Some(match folder_named_in(&error) {
        // The setting replaces the default, so it must repeat what the server has now.
        Some(folder) => {
            let paths: Vec<&str> = writes.iter().map(String::as_str).chain([folder.as_str()]).collect();
            format!("{start} write there with `write = {}`.", serde_json::json!(paths))
        }
        None => {
            format!("{start} change the project with `write = [\".\"]`, or connect with `hosts = [\"HOST:PORT\"]`.")
        }
    })
}

/// Returns the folder of the last path that an error quotes. A whole home is too much, so there it is the path itself.
fn folder_named_in(error: &str) -> Option<String> {
    let mut quoted = error.split(['\'', '"']).filter(|piece| piece.starts_with('/') && !piece.contains('\n'));
    let path = Path::new(quoted.next_back()?);
    let home = std::env::home_dir().unwrap_or_default();
    let folder = path.parent().filter(|folder| !home.starts_with(folder)).unwrap_or(path);
    Some(folder.to_string_lossy().into_owned())
}
