//! Programs that copy, move, link, archive and change the permissions of files.

use std::path::Path;

use aforge_core::{Catastrophe, EffectKind, Place};

use super::Call;
use crate::args::Args;
use crate::files::Made;
use crate::hazards;
use crate::text::{SOME_NAME, UNKNOWN, among, base_name, derived_from};
use crate::walk::Walk;

pub(super) fn mkdir(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, "-m --mode");
    for path in args.operands().into_iter().filter(|_| !args.asks_for_help()) {
        for real in walk.resolve(path, true) {
            if !walk.exists(&real) {
                walk.change_real(EffectKind::Create, &real);
                walk.remember(real, Made::Folder);
            }
        }
    }
    String::new()
}

pub(super) fn mktemp(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, "-p --suffix");
    let temporary = walk.variable("TMPDIR").filter(|folder| !folder.is_empty()).unwrap_or_else(|| "/tmp".to_owned());
    let in_temporary = args.operand(0).is_none() || args.has("-t --tmpdir");
    let folder = args.value("-p --tmpdir").unwrap_or(if in_temporary { &temporary } else { "." });
    let stem = args.operand(0).unwrap_or("tmp.").trim_end_matches('X');
    // The name is new, so any name that nothing else has will stand for it.
    let path = Path::new(folder).join(format!("{stem}XXXXXX{}", walk.made.len())).to_string_lossy().into_owned();
    for real in walk.resolve(&path, false) {
        walk.change_real(EffectKind::Create, &real);
        walk.remember(real, if args.has("-d --directory") { Made::Folder } else { Made::Text(String::new()) });
    }
    path + "\n"
}

pub(super) fn tee(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let (args, text) = (Args::parse(call.words, ""), call.input.unwrap_or(UNKNOWN));
    args.operands().iter().for_each(|path| walk.write(path, text, args.has("-a --append")));
    text.to_owned()
}

/// `cp`, `install`, `ln` and `mv`.
pub(super) fn transfer(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let installs = call.name == "install";
    let args = Args::parse(
        call.words,
        if installs {
            "-t --target-directory -m --mode -o --owner -g --group"
        } else {
            "-t --target-directory -S --suffix"
        },
    );
    let mut sources = args.operands();
    if args.asks_for_help() || (installs && args.has("-d --directory")) {
        return mkdir(walk, call);
    }
    let folder = args.value("-t --target-directory").or((call.name == "ln" && sources.len() == 1).then_some("."));
    let Some(destination) = folder.or_else(|| sources.pop()) else { return String::new() };
    let replaces_link = call.name == "ln"
        && args.has("-n --no-dereference")
        && Path::new(&walk.resolve(destination, false).concat()).is_symlink();
    let into_folder = !(args.has("-T --no-target-directory") || replaces_link)
        && (folder.is_some() || sources.len() > 1 || destination.ends_with('/') || walk.is_folder(destination));
    let keeps_existing = match call.name {
        "ln" => !args.has_or_abbreviates("-f --force"),
        _ => args.has("-n --no-clobber -b --backup") && !args.has("-f --force"),
    };
    for source in sources {
        let target = if into_folder { format!("{destination}/{}", base_name(source)) } else { destination.to_owned() };
        let made = match call.name {
            "ln" if args.has("-s --symbolic") => Some(Made::Link(source.to_owned())),
            "mv" => Some(walk.move_away(source, &target)),
            _ => walk.copy_of(source),
        };
        // `filter a > b && mv b a` is an edit in two steps.
        let edits =
            call.name == "mv" && matches!(&made, Some(Made::Text(text)) if !text.is_empty()) && walk.has_read(&target);
        walk.put(&target, made, keeps_existing || edits, among(call.name, "cp install"));
    }
    String::new()
}

impl Walk<'_> {
    pub(super) fn copy_of(&mut self, source: &str) -> Option<Made> {
        self.look(source);
        let real = self.resolve(source, true).pop()?;
        match self.made.get(&real) {
            _ if real == "/dev/zero" || real == "/dev/urandom" => Some(Made::Text(self.read(source))),
            Some(made) if *made != Made::Moved => Some(made.clone()),
            _ if self.is_folder(source) => Some(Made::Folder),
            _ => Some(Made::CopyOf(real)),
        }
    }

    /// Within the project a move loses nothing. Out of it, or anywhere else, it is a deletion.
    fn move_away(&mut self, source: &str, target: &str) -> Made {
        let kept = self.resolve(target, false).iter().all(|real| self.place(real) == Place::Project);
        let mut made = Made::Moved;
        for real in self.resolve(source, false) {
            let renames = kept && self.place(&real) == Place::Project;
            self.change_real(if renames { EffectKind::Edit } else { EffectKind::Delete }, &real);
            made = self.made.remove(&real).filter(|_| Path::new(&real).symlink_metadata().is_err()).unwrap_or(made);
        }
        made
    }

    /// Leaves something at `target`. A copy writes through a symlink there; a move or a link replaces it.
    pub(super) fn put(&mut self, target: &str, made: Option<Made>, keeps_existing: bool, follows: bool) {
        if let (Some(Made::Text(text)), true, false) = (&made, follows, keeps_existing) {
            return self.write(target, text, false);
        }
        for real in self.resolve(target, follows) {
            let merges = made == Some(Made::Folder) && self.is_folder(&real);
            match keeps_existing || merges {
                true if merges => self.change_within(EffectKind::Edit, &real),
                true => self.change_real(EffectKind::Edit, &real),
                false => self.change_real(EffectKind::Overwrite, &real),
            }
            if let Some(made) = made.clone().filter(|_| !(keeps_existing && self.exists(&real))) {
                self.remember(real, made);
            }
        }
    }
}

pub(super) fn permissions(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, if call.name == "setfacl" { "-m -x -M -X --set --modify --remove" } else { "" });
    // `chmod -x file` gives its mode in the shape of a flag.
    let mode_is_flag = among(call.name, "chmod chattr") && args.has("-r -w -x -i -a -s -t");
    let flattens = args.has_or_abbreviates("-R --recursive")
        && args.operand(0).is_some_and(|mode| among(mode, "0 000 0000 777 0777 a-rwx a+rwx"));
    let has_no_mode = mode_is_flag || call.name == "setfacl" || args.has("--reference");
    for path in args.operands().into_iter().skip(usize::from(!has_no_mode)).filter(|_| !args.asks_for_help()) {
        walk.change(EffectKind::Permissions, path);
        if flattens && walk.is_folder(path) {
            walk.explaining("gives every file the same mode, and the old ones are lost", "", |walk| {
                walk.change_within(EffectKind::Overwrite, path)
            });
        }
        let covers_own = |real: &String| walk.host_env.own.iter().any(|own| own.starts_with(real));
        if args.has_or_abbreviates("-R --recursive")
            && walk.scope.is_local()
            && walk.resolve(path, true).iter().any(covers_own)
        {
            walk.catastrophe(EffectKind::Permissions, path, Place::Outside, Catastrophe::Tamper);
        }
    }
    String::new()
}

pub(super) fn dd(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let setting = |name: &str| call.words.iter().rev().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    let text = walk.read_all(setting("if"), call.input).unwrap_or_else(|| UNKNOWN.to_owned());
    let text = if setting("count").is_some() { derived_from(Some(&text)) } else { text };
    match setting("of") {
        Some(path) if !hazards::is_stream(path) => walk.write(path, &text, false),
        _ => return text,
    }
    String::new()
}

pub(super) fn tar(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    // In `tar xzf a.tgz` the first word is flags without their dash, and `f` need not come last.
    let mut words = call.words.to_vec();
    if let Some(first) = words.first_mut().filter(|first| !first.starts_with('-')) {
        *first = format!("-{}{}", first.replace('f', ""), if first.contains('f') { "f" } else { "" });
    }
    let commands = "-I --use-compress-program --to-command --checkpoint-action --rsh-command -F --info-script";
    let args =
        Args::parse(&words, &format!("-f --file -C --directory -T --files-from -X --exclude --transform {commands}"));
    let (archive, folder) = (args.value("-f --file").filter(|file| *file != "-"), args.value("-C --directory"));
    for command in args.values(commands) {
        walk.script_in_child(command.trim_start_matches("exec="), Vec::new(), Some(UNKNOWN));
    }
    if args.has("-c --create -r --append -u --update") {
        walk.in_folder(folder, |walk| {
            for path in args.operands() {
                if archive.is_some() {
                    walk.look(path)
                } else {
                    drop(walk.read(path))
                }
                if args.has("--remove-files") {
                    walk.change(EffectKind::Delete, path);
                }
            }
        });
        archive.into_iter().for_each(|file| walk.write(file, SOME_NAME, !args.has("-c --create")));
    } else {
        archive.into_iter().for_each(|file| walk.look(file));
        if args.has("-x --extract --get") && !args.has("-O --to-stdout") {
            walk.change_within(EffectKind::Edit, folder.unwrap_or("."));
        }
    }
    derived_from(call.input)
}
