//! Searches the objects that git is about to push for secrets.

use std::io::{self, BufRead, Read};

use aforge_core::{Secrets, may_be_secret, secrets_in, start_of};
use aforge_inspect::has_secret_name;

use crate::scanning::each_secret;

const MAX_FINDINGS: usize = 20;
const MAX_HEADER_LEN: u64 = 16 * 1024;
const MAX_SETTINGS_LEN: u64 = 1 << 20;

/// Reads the objects as `git cat-file --batch` gives them, each after the commit that first has it.
pub fn secrets_among(secrets: &Secrets, mut objects: impl BufRead) -> io::Result<Vec<String>> {
    let mut findings: Vec<(String, String)> = Vec::new();
    let mut commit = String::new();
    loop {
        let mut header = Vec::new();
        objects.by_ref().take(MAX_HEADER_LEN).read_until(b'\n', &mut header)?;
        let header = String::from_utf8_lossy(&header);
        let (kind, id, size, path) = match header.trim_end_matches('\n').splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["end"] => return Ok(findings.into_iter().map(|(_, words)| words).collect()),
            [kind, id, size, path] => (kind, id, size.parse::<u64>().map_err(io::Error::other)?, path),
            _ => return Err(io::Error::other("git could not list them")),
        };
        if kind == "commit" || kind == "tag" {
            commit = format!("{kind} {}", id.get(..10).unwrap_or(id));
        }
        let place = if kind == "blob" { start_of(path, 300) } else { "its message".to_owned() };
        let mut note = |name: String, line: usize| {
            // Each later version of a file would name the same secret again.
            let key = format!("{name} {place}");
            if findings.len() < MAX_FINDINGS && findings.iter().all(|(known, _)| *known != key) {
                findings.push((key, format!("{name}, on line {line} of {place} in {commit}")));
            }
        };
        let mut contents = objects.by_ref().take(size);
        if kind == "blob" && has_secret_name(path) && size <= MAX_SETTINGS_LEN {
            let mut bytes = Vec::new();
            contents.read_to_end(&mut bytes)?;
            search_secret_file(secrets, &bytes, &mut note)?;
        } else if kind != "tree" {
            each_secret(secrets, &mut contents, |found, line| note(found.name(), line))?;
        }
        io::copy(&mut contents, &mut io::sink())?;
        objects.read_exact(&mut [0])?;
    }
}

/// A file such as `.env` may have been committed and then removed, so that its values are no longer known.
fn search_secret_file(secrets: &Secrets, bytes: &[u8], note: &mut impl FnMut(String, usize)) -> io::Result<()> {
    each_secret(secrets, bytes, |found, line| note(found.name(), line))?;
    let text = String::from_utf8_lossy(bytes);
    for assignment in secrets_in(&text, true) {
        let value = text.get(assignment.range.clone()).unwrap_or_default();
        // The search has already found a value that it knows, or has seen that it is upstream.
        if may_be_secret(value) && secrets.with_public().find(value.as_bytes()).is_empty() {
            let line = text.get(..assignment.range.start).unwrap_or_default().split('\n').count();
            note(start_of(&assignment.name, 64), line);
        }
    }
    Ok(())
}
