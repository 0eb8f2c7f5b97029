//! The diagnostic log that `AFORGE_LOG` switches on, and what each kind of process does on a panic.
//!
//! Events name ids, rules, paths and hosts, and never a command, an argument or a file's contents. Each line is masked
//! as well, since an error's message can quote what it was given.

use std::io::{self, Write};
use std::panic::PanicHookInfo;

use aforge_core::{mask_secrets, plain};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{FilterExt, Targets, filter_fn};
use tracing_subscriber::prelude::*;

use crate::terminal::{BAD, CAUTION, tell};

const VARIABLE: &str = "AFORGE_LOG";

/// Takes one event at a time, and writes it to standard error with secrets masked.
struct MaskedLines;

impl Write for MaskedLines {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(event);
        // The heading ends in a module's name. One such as `secrets` would make the next word look like its value.
        let (heading, message) = line.split_once(": ").unwrap_or(("", &line));
        io::stderr().write_all(format!("{heading}: {}\n", plain(mask_secrets(message).trim_end())).as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the log if `AFORGE_LOG` names a level, such as `debug`, or levels by crate, such as `aforge_sandbox=debug`.
pub(crate) fn start_log() {
    let Some(wanted) = aforge_engine::variable(VARIABLE) else { return };
    let Some(targets) = parse_targets(&wanted) else {
        let why = format!("{VARIABLE} is not understood, so there is no log; set it to error, warn or debug");
        return tell(CAUTION, "note", &why);
    };
    // Libraries log requests and their headers, so only aforge's own events are ever shown.
    let filter = targets.and(filter_fn(|event| event.target().starts_with("aforge")));
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(|| MaskedLines).with_filter(filter))
        .init();
    tracing::debug!(version = env!("CARGO_PKG_VERSION"), pid = std::process::id(), "started");
}

fn parse_targets(wanted: &str) -> Option<Targets> {
    let targets: Targets = wanted.to_lowercase().parse().ok()?;
    // The parser takes any other word for the name of a crate, and would then show nothing.
    let is_ours = |(target, _): (&str, LevelFilter)| target.starts_with("aforge");
    targets.iter().all(is_ours).then_some(targets)
}

/// Makes a panic on any thread end the process with `status`. For one command, there is nothing to carry on with.
pub(crate) fn exit_on_panic(status: u8) {
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(status.into());
    }));
}

/// Lets a panic end only the request that met it. A server has other callers.
pub(crate) fn unwind_on_panic() {
    std::panic::set_hook(Box::new(report));
}

/// Makes a panic on any thread end the process at once. A supervisor that lost a thread would enforce only in part.
pub(crate) fn abort_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        report(panic);
        std::process::abort();
    }));
}

fn report(panic: &PanicHookInfo<'_>) {
    tell(BAD, "failed", &mask_secrets(&format!("this is a fault in aforge; please report it: {panic}")));
}
