//! The `aforge` command.

mod arguments;
mod attempt;
mod audit;
mod channels;
mod chat;
mod check;
mod code;
mod demo;
mod demo_enterprise;
mod diagnostics;
mod diff;
mod doctor;
mod editing;
mod embedder;
mod error;
mod explain;
mod federation;
mod hook;
mod input;
mod install;
mod jobs;
mod log;
mod manuals;
mod memory;
mod output;
mod plan;
mod policy;
mod report;
mod review;
mod run;
mod scoreboard;
mod scratch;
mod serve;
mod sessions;
mod shell;
mod team;
mod terminal;
mod tickets;
mod undo;
mod vault;
mod well;
mod witness;
mod wrap;

use aforge_core::Ending;
use aforge_databases::{SQLITE_ARGUMENT, sqlite_main};
use aforge_engine::{Engine, EngineError};
use aforge_sandbox::{SHIM_ARGUMENT, SUPERVISOR_ARGUMENT, exit_at_once, shim_main, supervisor_main};
use aforge_vault::Answer;
use clap::Parser;

use crate::arguments::{Arguments, Command, Leases, Tour};
use crate::error::{CliError, Status};
use crate::terminal::{BAD, CAUTION, tell};

fn main() {
    exit_at_once(match std::env::args_os().take(5).collect::<Vec<_>>().as_slice() {
        [_, first, descriptors] if first == SUPERVISOR_ARGUMENT => {
            diagnostics::abort_on_panic();
            supervisor_main(&descriptors.to_string_lossy())
        }
        [_, first, task @ ..] if first == SQLITE_ARGUMENT => sqlite_main(task),
        [_, first, ..] if first == SHIM_ARGUMENT => shim_main(&std::env::args_os().skip(2).collect::<Vec<_>>()),
        _ => command_line(),
    })
}

fn command_line() -> u8 {
    let is_hook = std::env::args_os().nth(1).is_some_and(|command| command == "hook");
    let own_failure = if is_hook { hook::BLOCKING_STATUS } else { Ending::FAILURE_STATUS };
    diagnostics::exit_on_panic(own_failure);
    if is_hook {
        aforge_sandbox::exit_on_abort::<{ hook::BLOCKING_STATUS }>();
    }
    // A hook runs around each of an agent's calls, so it does not wait for the other commands to be listed.
    let parsed = match is_hook.then(|| hook::HookArguments::try_parse_from(std::env::args_os().skip(1))) {
        Some(Ok(arguments)) => Ok(Command::Hook(arguments)),
        _ => Arguments::try_parse().map(|arguments| arguments.command),
    };
    let command = match parsed {
        Ok(command) => command,
        Err(error) => {
            // With no terminal to print to, the status still tells.
            let _ = error.print();
            return if error.use_stderr() { own_failure } else { 0 };
        }
    };
    // For these, status 1 would mean something else.
    let needs_own =
        matches!(command, Command::Run(_) | Command::Check(_) | Command::Wrap(_) | Command::Code(_) | Command::Hook(_));
    let on_failure = if needs_own { own_failure } else { 1 };
    diagnostics::start_log();
    if matches!(command, Command::Serve(_) | Command::Open { .. } | Command::Mcp { action: None, .. }) {
        diagnostics::unwind_on_panic();
    }
    match dispatch(command) {
        Ok(status) => status,
        Err(CliError::Output(error)) if error.kind() == std::io::ErrorKind::BrokenPipe => 141,
        Err(CliError::Engine(EngineError::State { .. } | EngineError::Vault(_)))
            if std::env::var_os("AFORGE_CONTAINED").is_some() =>
        {
            tell(
                BAD,
                "failed",
                "aforge's state is hidden in its sandbox; give this as a whole command, with no pipe or `&&`",
            );
            on_failure
        }
        Err(failure) => {
            tell(BAD, "failed", &failure.to_string());
            on_failure
        }
    }
}

fn dispatch(command: Command) -> Status {
    let engine = &Engine::from_environment(
        matches!(&command, Command::Serve(serve) if serve.upstream_env),
        &aforge_integrations::BuiltIn,
    )?;
    let needs_ledger = matches!(
        command,
        Command::Run(_) | Command::Undo(_) | Command::Log { .. } | Command::Sessions { .. } | Command::Review(_)
    );
    if needs_ledger && aforge_vault::known_loss(&engine.folders.state.join("vault.db")).is_some() {
        tell(
            CAUTION,
            "note",
            "the ledger has lost entries; its owner should run `aforge vault verify`, which says what to do",
        );
    }
    match command {
        Command::Hook(arguments) => hook::hook(engine, &arguments),
        Command::Notify { ticket } => Ok(aforge_integrations::ask_on_desktop(engine, &ticket).map(|()| 0)?),
        Command::Sessions { json, last } => sessions::sessions(engine, last, json),
        Command::Review(arguments) => review::review(engine, &arguments),
        Command::Install { placement, exempt } => install::change(engine, &placement, Some(exempt)),
        Command::Uninstall(placement) => install::change(engine, &placement, None),
        Command::Jobs { action, json, as_agent } => jobs::jobs(engine, action, json, as_agent.as_deref(), dispatch),
        Command::Plan(command) => plan::plan(engine, command),
        Command::Build(arguments) => plan::recipes::build(engine, arguments),
        Command::Audit(arguments) => plan::recipes::audit(engine, arguments),
        Command::Deploy(arguments) => plan::recipes::deploy(engine, arguments),
        Command::Code(arguments) => code::code(engine, arguments),
        Command::Leases { action: None, json } => tickets::leases(engine, json),
        Command::Shell => shell::shell(engine, dispatch),
        Command::Chat(arguments) => chat::chat(engine, arguments),
        Command::Memory { action, json } => memory::memory(engine, action, json),
        Command::Scoreboard { json, last } => scoreboard::scoreboard(engine, last, json),
        Command::Wrap(arguments) => wrap::wrap(engine, &arguments),
        Command::Run(arguments) => run::run(engine, &arguments),
        Command::Check(arguments) => check::check(engine, &arguments),
        Command::Undo(arguments) => undo::undo(engine, &arguments),
        Command::Diff { run, stat } => {
            diff::show_all(&undo::find_parts(engine, &run, aforge_engine::Whose::Anyones, true)?, stat)
        }
        Command::Log { json, last, wanted } => log::log(engine, &wanted, json, last),
        Command::Report { format, wanted } => audit::report(engine, &wanted, format),
        Command::Holds { json, watch: true, .. } => tickets::watch(engine, json),
        Command::Holds { json, as_agent, .. } => tickets::holds(engine, json, as_agent),
        Command::Open { folder, print } => serve::open(engine, &folder, print),
        Command::Channels { action, json } => channels::channels(engine, action.as_ref(), json),
        Command::Well { change, json } => well::well(engine, change.as_ref(), json),
        Command::Witness(arguments) => witness::witness(engine, arguments),
        Command::Approve { id, until, always } => {
            let until = until.or(always.then_some(jiff::Timestamp::MAX));
            tickets::answer(engine, &id, until.map_or(Answer::Approve, Answer::LeaseUntil))
        }
        Command::Deny { id } | Command::Leases { action: Some(Leases::Revoke { id }), .. } => {
            tickets::answer(engine, &id, Answer::Deny)
        }
        Command::Halt { team } => tickets::halt(engine, team),
        Command::Resume { team } => tickets::resume(engine, team),
        Command::Join(arguments) => team::join(engine, arguments),
        Command::Leave => team::leave(engine),
        Command::Worker(arguments) => team::work(engine, arguments),
        Command::Vault(command) => vault::vault(engine, &command),
        Command::Policy(command) => policy::policy(engine, &command),
        Command::Trust { folder, revoke, dry_run } => policy::trust(engine, &folder, revoke, dry_run),
        Command::Gc { days, mib } => undo::collect(engine, days, mib),
        Command::Completions { shell } => manuals::completions(shell),
        Command::Manuals { folder } => manuals::write_pages(&folder),
        Command::Doctor => doctor::doctor(engine),
        Command::Demo { tour: None } => demo::demo(engine),
        Command::Demo { tour: Some(Tour::Enterprise) } => demo_enterprise::demo(engine),
        Command::Serve(arguments) => serve::serve(engine, arguments),
        Command::Mcp { surface, action: Some(action), .. } => federation::import(engine, &surface.folder, action),
        Command::Mcp { surface, actor, action: None } => serve::mcp(engine, &surface, &actor),
        Command::Federation(arguments) => federation::federation(engine, arguments),
        Command::Actors { change } => serve::actors(engine, change),
        Command::JudgeKey => terminal::say(&engine.public_judge_key()?),
    }
}
