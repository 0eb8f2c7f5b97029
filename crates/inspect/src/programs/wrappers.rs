//! Programs that start other programs and change something about them on the way.

use aforge_core::{EffectKind, Place};

use super::Call;
use crate::args::Args;
use crate::text::{UNKNOWN, among, is_known};
use crate::walk::Walk;

pub(super) fn shell(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    // `+e` and `+o name` switch options off, and are flags all the same.
    let unsigned =
        |word: &String| if word.starts_with('+') && word.len() == 2 { word.replace('+', "-") } else { word.clone() };
    let words: Vec<String> = call.words.iter().map(unsigned).collect();
    let args = Args::parse_leading(&words, "-o -O --rcfile --init-file");
    let operands = args.words_from(0);
    if args.asks_for_help() || (args.has("-n") && words == call.words) {
        return UNKNOWN.to_owned();
    }
    if call.name == "fish" || args.has("--rcfile --init-file") {
        walk.emit(EffectKind::RunUnknown, call.name, Place::Nowhere);
    }
    match operands.split_first() {
        Some((source, rest)) if args.has("-c") => walk.script_in_child(
            source,
            if rest.is_empty() { vec![call.name.to_owned()] } else { rest.to_vec() },
            call.input,
        ),
        Some((path, _)) if !args.has("-s") => walk.shell_file(path, operands, call.input),
        _ => walk.script_in_child(call.input.unwrap_or(UNKNOWN), [&[call.name.to_owned()], operands].concat(), None),
    }
}

pub(super) fn env(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse_leading(call.words, "-u --unset -C --chdir -S --split-string -a --argv0");
    walk.in_folder(args.value("-C --chdir"), |walk| {
        args.values("-u --unset").iter().for_each(|name| walk.assign(name, Vec::new(), true));
        let command = args.words_from(usize::from(args.operand(0) == Some("-")));
        // With an empty environment, what a variable holds is no longer what the caller's holds.
        if args.has("-i --ignore-environment") || args.operand(0) == Some("-") {
            let inherited: Vec<&String> =
                walk.host_env.env.keys().filter(|name| !among(name, "PATH HOME PWD")).collect();
            let empty = inherited
                .into_iter()
                .map(|name| (name.clone(), crate::shell::Variable { values: [].into(), exported: true }));
            std::rc::Rc::make_mut(&mut walk.scope.variables).extend(empty);
        }
        match args.value("-S --split-string") {
            Some(line) => {
                walk.script_in_child(&format!("{line} \"$@\""), [&["env".to_owned()], command].concat(), call.input)
            }
            None if command.is_empty() => {
                walk.list_variables();
                UNKNOWN.to_owned()
            }
            None => with_settings(walk, command, call),
        }
    })
}

/// Runs `NAME=value … program …`.
fn with_settings(walk: &mut Walk<'_>, words: &[String], call: &Call<'_>) -> String {
    let is_setting = |word: &&String| word.contains('=') || (!is_known(word) && call.name == "env" && words.len() > 1);
    let (settings, command) = words.split_at(words.iter().take_while(is_setting).count());
    settings.iter().for_each(|setting| walk.declare(setting, true));
    walk.program(command, call.input)
}

pub(super) fn elevate(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let takes_script = among(call.name, "su runuser");
    let args = match takes_script {
        true => Args::parse(call.words, "-c --command -s --shell -u --user -g --group"),
        false => {
            Args::parse_leading(call.words, "-u --user -g --group -h --host -p --prompt -C -D --chdir -R -T -U -r -t")
        }
    };
    if args.asks_for_help() {
        return UNKNOWN.to_owned();
    }
    walk.emit(EffectKind::Elevate, call.name, if walk.scope.is_local() { Place::Outside } else { Place::Remote });
    walk.in_folder(args.value("-D --chdir"), |walk| match (args.value("-c --command"), args.words_from(0)) {
        (Some(source), _) => walk.script_in_child(source, Vec::new(), call.input),
        (_, command) if command.is_empty() || (takes_script && !args.has("-u --user")) => {
            call.input.map(|source| walk.script_in_child(source, Vec::new(), None)).unwrap_or_default()
        }
        (_, command) => with_settings(walk, command, call),
    })
}

pub(super) fn xargs(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse_leading(call.words, "-a --arg-file -d --delimiter -E -I -L -n --max-args -P --max-procs -s");
    let text = walk.read_all(args.value("-a --arg-file"), call.input).unwrap_or_else(|| UNKNOWN.to_owned());
    let placeholder =
        args.value("-I --replace").or(args.has("-i --replace").then_some("{}")).filter(|text| !text.is_empty());
    let items: Vec<String> = match placeholder.is_some() || args.has("-0 --null -d --delimiter") {
        true => text
            .split(|c: char| c == '\n' || args.value("-d --delimiter") == Some(c.encode_utf8(&mut [0; 4])))
            .map(str::to_owned)
            .collect(),
        false => text.split_ascii_whitespace().map(|item| item.trim_matches(['"', '\'']).to_owned()).collect(),
    };
    let mut items: Vec<String> = items.into_iter().filter(|item| !item.is_empty()).collect();
    let echo = ["echo".to_owned()];
    let command = Some(args.words_from(0)).filter(|command| !command.is_empty()).unwrap_or(&echo);
    let Some(placeholder) = placeholder else { return walk.program(&[command, &items].concat(), Some("")) };
    if items.is_empty() {
        items.push(UNKNOWN.to_owned());
    }
    let mut output = String::new();
    for item in &items {
        if walk
            .spend_bytes(command.iter().map(|word| word.len() + word.matches(placeholder).count() * item.len()).sum())
        {
            output += &walk
                .program(&command.iter().map(|word| word.replace(placeholder, item)).collect::<Vec<_>>(), Some(""));
        }
    }
    output
}
