//! The `aforge` command.

mod arguments;
mod check;
mod demo;
mod diff;
mod doctor;
mod explain;
mod log;
mod policy;
mod run;
mod scratch;
mod terminal;
mod tickets;
mod undo;
mod vault;

use std::process::ExitCode;

use aforge_core::Ending;
use aforge_forge::{Forge, ForgeError, SnapshotError, VaultError, WARDEN_ARGUMENT};
use clap::Parser;

use crate::arguments::{Arguments, Command};
use crate::terminal::{BAD, tell};

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Forge(#[from] ForgeError),
    #[error(transparent)]
    Vault(#[from] VaultError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error("could not write: {0}")]
    Output(#[from] std::io::Error),
    #[error("{0}")]
    Other(String),
}

/// A command's exit status, or why it has none.
type Status = Result<u8, Failure>;

fn main() -> ExitCode {
    if let [_, first, descriptor] = std::env::args_os().take(4).collect::<Vec<_>>().as_slice()
        && first == WARDEN_ARGUMENT
    {
        return aforge_forge::warden_main(&descriptor.to_string_lossy());
    }
    std::panic::set_hook(Box::new(|panic| {
        tell(BAD, "failed", &format!("this is a fault in aforge; please report it: {panic}"));
        std::process::exit(Ending::FAILURE_STATUS.into());
    }));
    let command = match Arguments::try_parse() {
        Ok(arguments) => arguments.command,
        Err(error) => {
            // With no terminal to print to, the status still tells.
            let _ = error.print();
            return if error.use_stderr() { Ending::FAILURE_STATUS.into() } else { ExitCode::SUCCESS };
        }
    };
    // These two pass a command's own status on, so their failures need one of their own.
    let on_failure = if matches!(command, Command::Run(_) | Command::Check(_)) { Ending::FAILURE_STATUS } else { 1 };
    match dispatch(command) {
        Ok(status) => status.into(),
        Err(Failure::Output(error)) if error.kind() == std::io::ErrorKind::BrokenPipe => ExitCode::from(141),
        Err(failure) => {
            tell(BAD, "failed", &failure.to_string());
            on_failure.into()
        }
    }
}

fn dispatch(command: Command) -> Status {
    let forge = &Forge::from_environment()?;
    match command {
        Command::Run(arguments) => run::run(forge, &arguments),
        Command::Check(arguments) => check::check(forge, &arguments),
        Command::Undo(arguments) => undo::undo(forge, &arguments),
        Command::Diff { run, stat } => diff::diff(forge, &run, stat),
        Command::Log { json, last } => log::log(forge, json, last),
        Command::Holds { json } => tickets::holds(forge, json),
        Command::Approve { id } => tickets::answer(forge, &id, true),
        Command::Deny { id } => tickets::answer(forge, &id, false),
        Command::Halt => tickets::halt(forge),
        Command::Resume => tickets::resume(forge),
        Command::Vault(command) => vault::vault(forge, &command),
        Command::Policy(command) => policy::policy(forge, &command),
        Command::Trust { folder, revoke } => policy::trust(forge, &folder, revoke),
        Command::Gc { days, mib } => undo::collect(forge, days, mib),
        Command::Doctor => doctor::doctor(forge),
        Command::Demo => demo::demo(forge),
    }
}
