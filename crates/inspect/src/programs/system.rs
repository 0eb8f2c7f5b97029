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

/// A command may signal its own jobs. Any other process is somebody else's work.
pub(super) fn kill(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let signal = call.words.first().filter(|first| first.starts_with('-')).map_or("", String::as_str);
    let skipped = if among(signal, "-s -n") { 2 } else { usize::from(!signal.is_empty()) };
    if signal == "-0" {
        walk.emit(EffectKind::Observe, "kill", Place::Nowhere);
    } else if !among(signal, "-l -L --help")
        && call.words.iter().skip(skipped).any(|target| !target.starts_with('%') && target != "--")
    {
        walk.emit(EffectKind::Administer, "kill", Place::Outside).detail =
            Some("stops a process that this command did not start".to_owned());
    }
    String::new()
}

/// The person's controls are not for a governed command, and nor is other state.
pub(super) fn aforge(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(
        call.words,
        "-c --cwd --wait --timeout --batch --checkpoint --key --allow-read --allow-write --allow-host --actor --model --session",
    );
    let steers = |name: &String| name.starts_with("AFORGE_") || name.starts_with("XDG_") || name == "HOME";
    let redirected = walk.scope.variables.keys().any(steers);
    match args.operand(0).unwrap_or("help") {
        _ if args.asks_for_help() => {}
        command if redirected || !among(command, "run check log holds diff doctor demo vault policy help") => {
            walk.catastrophe(EffectKind::Administer, "aforge", Place::Outside, Catastrophe::Tamper);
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
