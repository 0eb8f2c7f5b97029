//! Lists a folder's saved conversations, for `--sessions` and `/sessions`.

use std::io::Write;
use std::path::Path;

use aforge_agent::Records;
use aforge_engine::local_time;

use crate::error::Status;
use crate::output::write_json;
use crate::terminal::{FAINT, STRONG, out, plain};

pub(super) fn list_sessions(records: &Records, folder: &Path, json: bool) -> Status {
    let (all, mut out) = (records.conversations(folder)?, out());
    if all.is_empty() && !json {
        writeln!(out, "There are no conversations in this folder.")?;
    }
    all.iter().try_for_each(|saved| match json {
        true => write_json(&mut out, saved),
        false => writeln!(
            out,
            "{STRONG}{:<18}{STRONG:#} {FAINT}{}{FAINT:#} {}",
            plain(&saved.name),
            local_time(saved.updated),
            plain(&saved.title)
        ),
    })?;
    Ok(out.flush().map(|()| 0)?)
}
