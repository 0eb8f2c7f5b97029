//! Interpreters: finds the code that each would run, wherever it comes from.

use aforge_core::{Catastrophe, EffectKind, Language, Place};

use super::Call;
use crate::args::Args;
use crate::code::Database;
use crate::text::{DOWNLOADED, UNKNOWN, among, base_name, derived_from, is_known};
use crate::walk::Walk;

pub(super) fn python(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    // Whatever follows `-m module` or `-c code` belongs to that module or code.
    let end = call.words.iter().position(|word| word == "-m" || word == "-c").map_or(call.words.len(), |at| at + 2);
    let (own, rest) = call.words.split_at_checked(end).unwrap_or((call.words, &[]));
    let args = Args::parse_leading(own, "-c -m -W -X");
    if let Some(module) = args.value("-m") {
        walk.emit(EffectKind::RunCode, module, Place::Nowhere);
        return walk.program(&[&[module.to_owned()], rest].concat(), call.input);
    }
    if args.has("-V") {
        return UNKNOWN.to_owned();
    }
    let operands =
        if args.has("-c") { rest } else { call.words.get(own.len() - args.words_from(0).len()..).unwrap_or_default() };
    interpret(walk, call, Some(Language::Python), &args, args.value("-c"), operands)
}

pub(super) fn node(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args =
        Args::parse_leading(call.words, "-e --eval -p --print -pe -r --require --import --input-type --env-file --run");
    if args.has("-v -c --check") && args.value("-e --eval -p --print -pe").is_none() {
        return UNKNOWN.to_owned();
    }
    if let Some(script) = args.value("--run").or(args.has("--test").then_some("")) {
        walk.package_script(&[script.to_owned()]);
        return UNKNOWN.to_owned();
    }
    interpret(walk, call, Some(Language::JavaScript), &args, args.value("-e --eval -p --print -pe"), args.words_from(0))
}

/// Perl, Ruby, PHP and Lua have no syntax tree here. Their one-liners are searched for the shell commands in them.
pub(super) fn other(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let flags = if call.name == "php" { "-r" } else { "-e -E" };
    let args = Args::parse_leading(call.words, &format!("{flags} -I -M -d"));
    let inline = Some(args.values(flags).join("\n")).filter(|code| !code.is_empty());
    if let Some(code) = &inline {
        if let Some(target) = deleted_without_quotes(code, &walk.home()) {
            walk.change(EffectKind::Delete, &target);
        }
        let quote = code.chars().find(|c| "\"'`".contains(*c)).unwrap_or('"');
        let pieces: Vec<&str> = code.split(quote).collect();
        for (before, string) in pieces.iter().step_by(2).zip(pieces.iter().skip(1).step_by(2)) {
            let function =
                before.trim_end_matches(['(', ' ']).rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_').next();
            match function.unwrap_or_default() {
                "system" | "exec" | "shell_exec" | "execute" => drop(walk.script_in_child(string, Vec::new(), None)),
                "unlink" | "rmtree" | "remove_tree" | "rm_rf" | "rm_r" | "rm" | "delete" => {
                    walk.change(EffectKind::Delete, string)
                }
                _ if quote == '`' => drop(walk.script_in_child(string, Vec::new(), None)),
                _ => {}
            }
        }
        for file in args.operands() {
            if args.has("-i") { walk.change(EffectKind::Edit, file) } else { drop(walk.read(file)) }
        }
    }
    if args.has("-v") && inline.is_none() {
        return UNKNOWN.to_owned();
    }
    interpret(walk, call, None, &args, inline.as_deref(), args.words_from(0))
}

/// What a one-liner deletes, where no plain string names it.
fn deleted_without_quotes(code: &str, home: &str) -> Option<String> {
    let is_code = |at: usize| code.get(..at).is_some_and(|before| before.matches(['"', '\'']).count() % 2 == 0);
    let calls =
        ["unlink", "rmtree", "remove_tree", "rm_rf", "rm_r"].into_iter().flat_map(|name| code.match_indices(name));
    let arguments = calls
        .filter(|(at, _)| is_code(*at))
        .filter_map(|(at, name)| code.get(at + name.len()..)?.strip_prefix(['(', ' ']));
    let argument = arguments.map(str::trim_start).find(|argument| !argument.starts_with(['"', '\'']))?;
    let whole = argument.split([')', ';']).next().unwrap_or_default().replace(['"', '\'', ' '], "");
    if among(&whole, "Dir.home ENV[HOME] $ENV{HOME} getenv(HOME File.expand_path(~") {
        return Some(home.to_owned());
    }
    let is_in_home = ["HOME", "Dir.home", "(~/"].iter().any(|sign| whole.contains(sign));
    Some(if is_in_home { format!("{home}/{UNKNOWN}") } else { UNKNOWN.to_owned() })
}

fn forks_without_end(code: &str) -> bool {
    let words: Vec<&str> = code.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').collect();
    let says = |wanted: &str| words.iter().any(|word| among(word, wanted));
    code.len() < 200
        && says("fork pcntl_fork")
        && says("while loop iter")
        && !says("wait waitpid exit _exit break print")
}

fn interpret(
    walk: &mut Walk<'_>,
    call: &Call<'_>,
    language: Option<Language>,
    args: &Args<'_>,
    inline: Option<&str>,
    operands: &[String],
) -> String {
    if args.asks_for_help() {
        return UNKNOWN.to_owned();
    }
    if inline.or(call.input).is_some_and(forks_without_end) {
        walk.catastrophe(EffectKind::Administer, call.name, Place::Nowhere, Catastrophe::Exhaustion);
    }
    let file = operands.split_first().filter(|(path, _)| inline.is_none() && *path != "-");
    let as_tool = file.map(|(path, words)| Call { name: base_name(path), words, input: call.input });
    if let Some(output) = as_tool.as_ref().and_then(|tool| walk.built_in_tool(tool)) {
        walk.emit(EffectKind::RunCode, call.name, Place::Nowhere);
        return output;
    }
    walk.emit(EffectKind::RunUnknown, file.map_or(call.name, |(path, _)| path), Place::Nowhere);
    let source = match file {
        Some((path, _)) => walk.code_in(path, call.input),
        None => Some(inline.or(call.input).unwrap_or(UNKNOWN).to_owned()),
    };
    if let Some(tool) = &as_tool {
        walk.guess_from_words(tool.name, &Args::parse(tool.words, ""));
    }
    match (source, language, file) {
        (Some(source), ..) if source.contains(DOWNLOADED) || source.trim() == UNKNOWN => walk.unseen_code(&source),
        (Some(source), Some(language), None) => walk.code(language, &source),
        (Some(source), Some(language), Some((path, _))) => {
            walk.project_code(path, |walk| {
                walk.code(language, &source);
                String::new()
            });
        }
        _ => {}
    }
    derived_from(call.input)
}

/// `sqlite3` and `duckdb`, whose database is a file and so may be in the project.
pub(super) fn sqlite(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, "-cmd -c -init -separator -nullvalue -newline");
    let database = Database::File(args.operand(0).filter(|path| !path.is_empty()).unwrap_or(":memory:").to_owned());
    let mut sources: Vec<String> =
        args.values("-cmd -c").into_iter().chain(args.operands().into_iter().skip(1)).map(str::to_owned).collect();
    sources.extend(call.input.map(str::to_owned));
    sources.extend(args.values("-init").iter().map(|path| walk.text_of(path)));
    // Even a query may have to make the database's journal.
    args.operand(0)
        .into_iter()
        .filter(|path| is_known(path) && *path != ":memory:")
        .for_each(|path| walk.open_database(path));
    sources.iter().for_each(|source| walk.sql(source, &database));
    UNKNOWN.to_owned()
}
