//! Programs that print text. What they print is followed, because it often becomes another command's arguments.

use std::path::Path;

use aforge_core::{Catastrophe, EffectKind, Place, is_secret_variable};

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::Call;
use crate::args::Args;
use crate::hazards;
use crate::text::{SOME_FILES, SOME_NAME, UNKNOWN, among, base_name, derived_from, is_known, unescape};
use crate::walk::Walk;

pub(super) fn echo(_: &mut Walk<'_>, call: &Call<'_>) -> String {
    let is_option = |word: &&String| {
        word.strip_prefix('-').is_some_and(|letters| !letters.is_empty() && letters.chars().all(|c| "neE".contains(c)))
    };
    let (options, words) = call.words.split_at(call.words.iter().take_while(is_option).count());
    let text = if options.concat().contains('e') { unescape(&words.join(" ")) } else { words.join(" ") };
    if options.concat().contains('n') { text } else { text + "\n" }
}

/// Widths and number formats are not followed. A NUL, as `xargs -0` wants it, becomes a new line.
pub(super) fn printf(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let mut words = call.words.iter().skip_while(|word| *word == "--").peekable();
    let format = unescape(&words.next().map(|format| format.replace("\\0", "\\n")).unwrap_or_default());
    let mut output = String::new();
    while walk.spend_bytes(format.len() + 32) {
        let (mut chars, mut consumed) = (format.chars(), false);
        while let Some(c) = chars.next() {
            match (c == '%').then(|| chars.find(|c| c.is_ascii_alphabetic() || *c == '%')).flatten() {
                None | Some('%') => output.push(c),
                Some(conversion) => {
                    let word = words.next().map_or("", String::as_str);
                    output += &if conversion == 'b' { unescape(word) } else { word.to_owned() };
                    consumed = true;
                }
            }
        }
        if !consumed || words.peek().is_none() {
            break;
        }
    }
    output
}

pub(super) fn cat(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    walk.read_all(Args::parse(call.words, "").operands(), call.input).unwrap_or_else(|| UNKNOWN.to_owned())
}

/// `base64` and `rev`, which can turn text that looks like nothing into a command.
pub(super) fn decode(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, "-w --wrap");
    let text = walk.read_all(args.operands(), call.input);
    let decoded = text.as_deref().filter(|text| is_known(text)).and_then(|text| match call.name {
        "rev" => Some(text.lines().flat_map(|line| line.chars().rev().chain(['\n'])).collect()),
        _ if args.has("-d -D --decode") => String::from_utf8(BASE64_STANDARD.decode(text.replace('\n', "")).ok()?).ok(),
        _ => None,
    });
    decoded.filter(|text| !text.contains(['\0', '\u{1}', '\u{2}'])).unwrap_or_else(|| derived_from(text.as_deref()))
}

pub(super) fn ls(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, "-I --ignore -w -T");
    let paths = if args.operand(0).is_some() { args.operands() } else { vec!["."] };
    paths.iter().for_each(|path| walk.glance(path));
    let listed = |walk: &mut Walk<'_>, path: &str| match args.has("-d --directory") || !walk.is_folder(path) {
        true => format!("{path}\n"),
        false if is_known(path) && walk.scope.is_local() => {
            walk.in_folder(Some(path), |walk| walk.expand_wildcards("*").join("\n") + "\n")
        }
        false => SOME_FILES.to_owned(),
    };
    if args.has("-l -R -i -s") { UNKNOWN.to_owned() } else { paths.iter().map(|path| listed(walk, path)).collect() }
}

/// `basename`, `dirname`, `pwd`, `readlink` and `realpath`.
pub(super) fn path_text(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, "-s --suffix");
    let path = args.operand(0).unwrap_or(".");
    let text = match call.name {
        "basename" if !is_known(base_name(path)) => SOME_NAME.to_owned(),
        "basename" => {
            base_name(path).strip_suffix(args.operand(1).unwrap_or_default()).unwrap_or(base_name(path)).to_owned()
        }
        "dirname" if !is_known(path) => UNKNOWN.to_owned(),
        "dirname" => match Path::new(path).parent().and_then(Path::to_str) {
            Some("") => ".".to_owned(),
            parent => parent.unwrap_or("/").to_owned(),
        },
        "readlink" if !args.has("-f -e -m --canonicalize") => UNKNOWN.to_owned(),
        _ => <[String; 1]>::try_from(walk.resolve(path, true)).map_or_else(|_| UNKNOWN.to_owned(), |[real]| real),
    };
    text + "\n"
}

/// Secret variables have stand-ins in a sandbox, so listing them all shows none. Asking for one by name is reading it.
pub(super) fn printenv(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    if call.words.iter().all(|word| word.starts_with('-')) {
        walk.list_variables();
    }
    for name in call.words.iter().filter(|name| is_secret_variable(name)) {
        if !walk.scope.is_local() || walk.host_env.env.contains_key(name) {
            walk.emit(EffectKind::ReadSecret, format!("${name}"), Place::Nowhere);
        }
    }
    call.words.first().and_then(|name| walk.variable(name)).unwrap_or_else(|| UNKNOWN.to_owned())
}

pub(super) fn sed(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, "-e --expression -f --file -l");
    let mut files = args.operands();
    let mut scripts = args.values("-e --expression");
    if !args.has("-e --expression -f --file") && !files.is_empty() {
        scripts.push(files.remove(0));
    }
    if args.has("-f --file") || scripts.iter().any(|script| sed_reaches_out(script)) {
        walk.emit(EffectKind::RunUnknown, "sed", Place::Nowhere);
    }
    if args.has_or_abbreviates("-i --in-place") {
        let empties = scripts.iter().any(|script| among(script.trim(), "d 1,$d"))
            || (args.has("-n") && !scripts.concat().contains('p'));
        for real in files.iter().flat_map(|file| walk.resolve(file, true)).collect::<Vec<_>>() {
            walk.change_real(if empties { EffectKind::Overwrite } else { EffectKind::Edit }, &real);
            let replacements = scripts.iter().filter_map(|script| script.rsplit(['/', '|']).nth(1));
            if hazards::locks_out_ssh(&real, &replacements.collect::<Vec<_>>().join("\n")) {
                walk.catastrophe(EffectKind::Edit, &real, walk.place(&real), Catastrophe::Lockout);
            }
        }
        return String::new();
    }
    derived_from(walk.read_all(files, call.input).as_deref())
}

/// Whether a script has a command that writes a file or runs a program: `w`, `W`, `e`, or `s` with such a flag.
fn sed_reaches_out(script: &str) -> bool {
    fn skip_to(chars: &mut std::str::Chars<'_>, delimiter: Option<char>) {
        while let Some(c) = chars.next().filter(|&c| Some(c) != delimiter) {
            if c == '\\' {
                chars.next();
            }
        }
    }
    let mut chars = script.chars();
    while let Some(c) = chars.next() {
        match c {
            'w' | 'W' | 'e' | 'r' | 'R' => return true,
            '/' => skip_to(&mut chars, Some('/')),
            '\\' | 's' | 'y' => {
                let delimiter = chars.next();
                (0..if c == '\\' { 1 } else { 2 }).for_each(|_| skip_to(&mut chars, delimiter));
            }
            'a' | 'i' | 'c' | '#' => skip_to(&mut chars, Some('\n')),
            ':' | 'b' | 't' | 'T' => drop(chars.find(|&c| c == ';' || c == '\n')),
            _ => {}
        }
    }
    false
}

pub(super) fn awk(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, "-F -v -f -i --include -e");
    let mut files = args.operands();
    let program =
        if args.has("-f -e") || files.is_empty() { args.value("-e").unwrap_or(UNKNOWN) } else { files.remove(0) };
    files.retain(|file| !file.contains('='));
    // Split at the quotes, so that the even pieces are code and the odd ones are strings.
    let plain = program.replace("\\\"", "").replace("||", "");
    let pieces: Vec<&str> = plain.split('"').collect();
    for (code, string) in pieces.iter().step_by(2).zip(pieces.iter().skip(1).step_by(2)) {
        let code = code.trim_end();
        let statement = code.rsplit([';', '{', '}', '(']).next().unwrap_or_default();
        if code.ends_with("system(") || code.ends_with('|') {
            walk.script_in_child(
                &format!("{string}{}", if string.ends_with(' ') { UNKNOWN } else { "" }),
                Vec::new(),
                Some(UNKNOWN),
            );
        } else if code.ends_with('>') && statement.contains("print") {
            walk.write(string, UNKNOWN, code.ends_with(">>"));
        }
    }
    let redirects = |statement: &str| statement.split_once("print").is_some_and(|(_, rest)| rest.contains(['>', '|']));
    let code: String = pieces.iter().step_by(2).copied().collect();
    if !is_known(program)
        || code.contains("system")
        || code.contains("getline")
        || code.split([';', '}']).any(redirects)
    {
        walk.emit(EffectKind::RunUnknown, "awk", Place::Nowhere);
    }
    if args.values("-i --include").contains(&"inplace") {
        files.iter().for_each(|file| walk.change(EffectKind::Edit, file));
    }
    derived_from(walk.read_all(files, call.input).as_deref())
}
