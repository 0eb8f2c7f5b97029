//! The task of `aforge chat -p`, and what is piped in beside it.

use std::io::{self, Read};
use std::time::Duration;

use rustix::fs::FileType;

use crate::error::CliError;
use crate::terminal::{CAUTION, has_input, tell};

/// One byte more than a task may have.
const MAX_READ: u64 = (1 << 20) + 1;
/// Some callers leave a pipe open and never write to it.
const PIPE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Task {
    pub words: String,
    pub piped: Option<String>,
}

impl Task {
    /// `None` if a person will type the tasks.
    pub(super) fn read(given: Option<String>, has_person: bool) -> Result<Option<Self>, CliError> {
        let task = match given {
            None if has_person => return Ok(None),
            Some(words) if words != "-" => Self { words, piped: piped()?.filter(|text| !text.trim().is_empty()) },
            _ => Self { words: input()?, piped: None },
        };
        if task.words.trim().is_empty() {
            let example = "aforge chat -p 'mend the failing test'";
            return Err(CliError::Other(format!("the task is empty; give one, as in `{example}`")));
        }
        Ok(Some(task))
    }
}

fn piped() -> Result<Option<String>, CliError> {
    match rustix::fs::fstat(io::stdin()).map(|file| FileType::from_raw_mode(file.st_mode)) {
        Ok(FileType::Fifo | FileType::RegularFile) if has_input(PIPE_TIMEOUT) => input().map(Some),
        Ok(FileType::Fifo) => {
            tell(
                CAUTION,
                "note",
                "nothing was piped in for 3 seconds, so the task goes without; `< /dev/null` skips the wait",
            );
            Ok(None)
        }
        _ => Ok(None),
    }
}

fn input() -> Result<String, CliError> {
    let mut bytes = Vec::new();
    io::stdin().take(MAX_READ).read_to_end(&mut bytes).map_err(|error| CliError::Other(error.to_string()))?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}
