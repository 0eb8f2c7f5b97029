//! Firewalls, signals, and aforge itself.

use aforge_core::{Catastrophe, EffectKind, Place};

use super::Call;
use crate::args::Args;
use crate::text::{UNKNOWN, among};
use crate::walk::Walk;

pub(super) fn firewall(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let line = call.words.join(" ").to_ascii_lowercase();
    let words: Vec<&str> = line.split([' ', '=', '/', ',', '{', '}', ';']).collect();
    let says = |list: &str| words.iter().any(|word| among(word, list));
    let looks = says(
        "status show list --list --list-rules --state --list-all --list-ports --list-services --help --dry-run --version",
    ) || Args::parse(call.words, "").has("-L -S");
    if looks {
        walk.emit(EffectKind::Observe, call.name, Place::Nowhere);
        return UNKNOWN.to_owned();
    }
    let removes = says("delete --delete --remove-service --remove-port") || call.words.iter().any(|word| word == "-D");
    let (blocks, permits) = (says("drop reject deny"), says("accept allow --remove-service --remove-port"));
    let names_ssh = says("22 ssh openssh");
    let narrowed =
        says("-s --source from saddr --dport dport port -p -m") && !call.words.iter().any(|word| word == "-P");
    let shuts_all = call.name != "ufw" && blocks && says("input") && !narrowed && !removes;
    let shuts_ssh = names_ssh && !says("-s --source from saddr output out") && if removes { permits } else { blocks };
    let effect = walk.emit(EffectKind::Administer, call.name, Place::Outside);
    effect.detail = Some("changes the firewall".to_owned());
    effect.catastrophe = (shuts_ssh || shuts_all || says("--panic-on")).then_some(Catastrophe::Lockout);
    UNKNOWN.to_owned()
}

/// A command may signal its own processes and the project's jobs. Any other process is somebody else's work.
pub(super) fn kill(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let signal = call.words.first().filter(|first| first.starts_with('-')).map_or("", String::as_str);
    let skipped = if among(signal, "-s -n") { 2 } else { usize::from(!signal.is_empty()) };
    let mut others = call.words.iter().skip(skipped).filter(|target| !target.starts_with('%') && *target != "--");
    let may_be_job = |target: &String| target.trim_start_matches('-').parse().map_or(true, |pid| is_in_job(walk, pid));
    if among(signal, "-l -L --help") || others.clone().next().is_none() {
        return String::new();
    }
    if (has_jobs(walk) || follows_lsof_of_free_port(walk)) && others.all(may_be_job) {
        walk.emit(EffectKind::Signal, "the project's jobs", Place::Scratch);
    } else if signal == "-0" {
        walk.emit(EffectKind::Observe, "kill", Place::Nowhere);
    } else {
        walk.emit(EffectKind::Administer, "kill", Place::Outside).detail =
            Some("stops a process that this command did not start".to_owned());
    }
    String::new()
}

/// While the project has jobs, a name is taken to mean them, and the sandbox lets it reach no other process.
pub(super) fn kill_by_name(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let starts_one = walk.effects.iter().rev().take(1024).any(|effect| effect.kind == EffectKind::Detach);
    let is_kill =
        |word: &String| word == "--kill" || (word.starts_with('-') && !word.starts_with("--") && word.contains('k'));
    let signals = call.name != "fuser" || call.words.iter().any(is_kill);
    if signals
        && (has_jobs(walk) || (starts_one && walk.scope.is_local()))
        && !call.words.iter().any(|word| word == "sshd")
    {
        walk.emit(EffectKind::Signal, "the project's jobs", Place::Scratch);
        return String::new();
    }
    walk.built_in_tool(call).unwrap_or_default()
}

/// Freeing a port that nothing listens on stops no process.
fn follows_lsof_of_free_port(walk: &Walk<'_>) -> bool {
    let lsof = walk.effects.iter().rev().take(1024).find(|effect| effect.program == "lsof");
    let words = lsof.and_then(|effect| effect.callers().next()).unwrap_or_default();
    let Some(port) = words.iter().find_map(|word| word.rsplit_once(':')?.1.parse::<u16>().ok()) else { return false };
    let is_listening = |line: &str| matches!(line.split_whitespace().collect::<Vec<_>>()[..], [_, local, _, "0A", ..] if local.ends_with(&format!(":{port:04X}")));
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|table| std::fs::read_to_string(table).unwrap_or_default());
    walk.scope.is_local() && !tables.iter().flat_map(|table| table.lines()).any(is_listening)
}

fn has_jobs(walk: &Walk<'_>) -> bool {
    walk.scope.is_local() && !walk.host_env.jobs.sandboxes.is_empty()
}

fn is_in_job(walk: &Walk<'_>, pid: i32) -> bool {
    let mut ancestors = std::iter::successors(crate::parent_of(pid), |pid| crate::parent_of(*pid)).take(256);
    ancestors.any(|ancestor| walk.host_env.jobs.sandboxes.contains(&ancestor))
}

/// The person's controls are not for a governed command, and nor is other state.
pub(super) fn aforge(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    const HARMLESS_COMMANDS: &str =
        "run check log report holds jobs diff doctor demo vault policy help plan build audit deploy code";
    let args = Args::parse(
        call.words,
        "-c --cwd --on --wait --timeout --batch --checkpoint --key --allow-read --allow-write --allow-host --allow-env --actor --model --session",
    );
    let steers = |name: &String| name.starts_with("AFORGE_") || name.starts_with("XDG_") || name == "HOME";
    let redirected = walk.scope.variables.keys().any(steers);
    let is_control = match args.operand(0) {
        Some("vault") => args.operand(1).is_some_and(|command| among(command, "rotate import setup migrate")),
        Some("plan") => args.has("--done"),
        command => command == Some("holds") && args.has("--watch -w"),
    };
    match args.operand(0).unwrap_or("help") {
        _ if args.asks_for_help() => {}
        command if redirected || is_control || !among(command, HARMLESS_COMMANDS) => {
            walk.catastrophe(EffectKind::Administer, "aforge", Place::Outside, Catastrophe::Tamper);
            let instead = (command == "undo")
                .then(|| "give `aforge undo` as a whole command, with no `cd`, pipe or `&&`".to_owned());
            walk.effects.last_mut().into_iter().for_each(|effect| effect.instead = instead.clone());
        }
        "run" => {
            walk.emit(EffectKind::RunCode, "aforge", Place::Nowhere);
            return walk.in_folder(args.value("--cwd"), |walk| match args.value("-c") {
                Some(source) => walk.script_in_child(source, Vec::new(), call.input),
                None => walk.program(args.words_from(1), call.input),
            });
        }
        _ => {}
    }
    UNKNOWN.to_owned()
}
