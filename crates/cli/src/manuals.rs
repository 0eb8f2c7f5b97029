//! `aforge completions` and `aforge manuals`.

use std::path::Path;

use aforge_core::plain;
use clap::CommandFactory;

use crate::arguments::Arguments;
use crate::error::{CliError, Status};
use crate::terminal::say;

pub(crate) fn completions(shell: clap_complete::Shell) -> Status {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "aforge", &mut script);
    say(String::from_utf8_lossy(&script).trim_end())
}

pub(crate) fn write_pages(folder: &Path) -> Status {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Arguments::command(), folder));
    written.map_err(|error| {
        CliError::Other(format!("cannot write in {}: {error}; name another folder", folder.display()))
    })?;
    say(&format!(
        "The pages are in {}. `man aforge` finds them if that is on your MANPATH.",
        plain(&folder.to_string_lossy())
    ))
}
