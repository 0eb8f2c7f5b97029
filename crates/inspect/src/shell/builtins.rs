//! The builtins that change the shell itself, or print text that later commands use.

use std::rc::Rc;

use aforge_core::{EffectKind, Place};

use super::syntax::{Word, bare, leading_name};
use crate::args::Args;
use crate::text::{UNKNOWN, among, derived_from, is_known};
use crate::walk::{Input, Walk};

const INERT: &str = ": true false test [ exit return break continue wait jobs disown fg bg umask ulimit type help times
    dirs caller history";

pub(crate) fn is_builtin(name: &str) -> bool {
    let others = "cd pushd popd eval source command builtin exec trap read unset export declare local set if for while until case function";
    among(name, INERT) || among(name, others)
}

impl Walk<'_> {
    /// `export` and its kin take assignments, which are not split as arguments are.
    pub(super) fn declaration(&mut self, words: &[Word]) -> Option<String> {
        let (name, words) = words.split_first()?;
        let name = bare(name).filter(|name| among(name, "export declare typeset local readonly"))?;
        let has_flag =
            |flag| words.iter().filter_map(|word| bare(word)).any(|word| word.starts_with('-') && word.contains(flag));
        let export = name == "export" || has_flag('x');
        if words.iter().all(|word| bare(word).is_some_and(|flag| among(flag, "-p -x -px -xp"))) {
            self.list_variables();
        }
        // `export $(cat .env)` loads the file, as `source` would, and prints nothing.
        let was_loading = std::mem::replace(&mut self.loading_settings, true);
        for word in words {
            if !self.assignment(word, export) {
                self.expand_words(std::slice::from_ref(word)).iter().for_each(|text| self.declare(text, export));
            }
        }
        self.loading_settings = was_loading;
        if has_flag('n') {
            self.emit(EffectKind::RunUnknown, "a variable that names another", Place::Nowhere);
        }
        Some(if words.is_empty() || has_flag('p') { UNKNOWN.to_owned() } else { String::new() })
    }

    pub(crate) fn declare(&mut self, text: &str, export: bool) {
        let name = leading_name(text);
        match text.strip_prefix(name).unwrap_or_default() {
            "" if export => self.assign(name, self.variable(name).into_iter().collect(), true),
            value if value.starts_with('=') => {
                self.assign(name, value.strip_prefix('=').map(str::to_owned).into_iter().collect(), export)
            }
            _ if !is_known(text) => self.load_unseen_variables(),
            _ => {}
        }
    }

    /// Unseen variables can steer any program that runs later.
    fn load_unseen_variables(&mut self) {
        self.scope.has_unseen_variables = true;
        self.emit(EffectKind::RunCode, "variables from a file", Place::Nowhere);
    }

    pub(super) fn builtin_or_program(&mut self, argv: &[String], input: Input<'_>) -> String {
        let Some((name, words)) = argv.split_first() else { return String::new() };
        match name.as_str() {
            "cd" | "pushd" | "popd" => self.change_folder(name, words),
            "eval" => return self.script(&words.strip_prefix(&["--".to_owned()]).unwrap_or(words).join(" "), input),
            "source" | "." => return self.source(words, input),
            "command" | "builtin" | "exec" => return self.run_plainly(words, input),
            "trap" => {
                if let [handler, _, ..] = Args::parse(words, "").operands().as_slice() {
                    self.within(self.scope.clone(), |walk| walk.script(handler, None));
                }
            }
            "read" | "mapfile" | "readarray" | "getopts" => self.read_variables(name, words, input),
            "unset" => words.iter().filter(|word| !word.starts_with('-')).for_each(|word| self.unset(word)),
            "export" | "declare" | "typeset" | "local" | "readonly" => {
                words.iter().for_each(|word| self.declare(word, name == "export"));
            }
            "let" => words.iter().for_each(|word| self.assign(leading_name(word), vec![UNKNOWN.to_owned()], false)),
            "set" if words.is_empty() => self.list_variables(),
            "set" => self.set(words),
            "shift" => {
                let count = words.first().map_or(1, |count| count.parse().unwrap_or(1));
                let positional = Rc::make_mut(&mut self.scope.positional);
                positional.drain(positional.len().min(1)..positional.len().min(1_usize.saturating_add(count)));
            }
            "printf" if words.first().is_some_and(|flag| flag == "-v") => {
                let text = self
                    .program(&[argv.get(..1).unwrap_or_default(), words.get(2..).unwrap_or_default()].concat(), None);
                self.assign(words.get(1).map_or("", String::as_str), vec![text], false);
            }
            // Each of these changes what a later word means, in a way that is not followed.
            "alias" | "hash" | "enable" | "shopt" => {
                if words.iter().any(|word| word.contains('=') || among(word, "-p -f dotglob expand_aliases")) {
                    self.emit(EffectKind::RunUnknown, name, Place::Nowhere);
                }
                for (_, meaning) in words.iter().filter_map(|word| word.split_once('=')) {
                    self.within(self.scope.clone(), |walk| walk.script(meaning, None));
                }
            }
            "wait" if words.is_empty() && self.forks == 0 => {
                // In place, since callers count positions among the effects.
                let recent = self.effects.iter_mut().rev().take(1024);
                recent
                    .filter(|effect| effect.kind == EffectKind::Detach)
                    .for_each(|effect| effect.kind = EffectKind::Invoke);
            }
            _ if among(name, INERT) => {}
            _ => return self.program(argv, input),
        }
        String::new()
    }

    fn run_plainly(&mut self, words: &[String], input: Input<'_>) -> String {
        let args = Args::parse_leading(words, "-a");
        if args.has("-v -V") {
            return UNKNOWN.to_owned();
        }
        self.deeper(|walk| walk.builtin_or_program(args.words_from(0), input))
    }

    fn unset(&mut self, name: &str) {
        Rc::make_mut(&mut self.scope.functions).remove(name);
        self.assign(name, Vec::new(), false);
    }

    fn set(&mut self, words: &[String]) {
        let args = Args::parse_leading(words, "-o");
        self.scope.exits_on_error |= args.has("-e") || args.values("-o").contains(&"errexit");
        self.scope.exits_on_error &= !words.iter().any(|word| word.starts_with('+'));
        // With `nounset`, bash stops at an unset variable instead of taking it as empty.
        self.scope.has_unseen_variables |= args.has("-u") || args.values("-o").contains(&"nounset");
        let arguments = args.words_from(0);
        if arguments.first().is_some_and(|first| !first.starts_with('+')) {
            self.scope.positional = Rc::new(self.scope.positional.iter().take(1).chain(arguments).cloned().collect());
        }
    }

    fn change_folder(&mut self, builtin: &str, words: &[String]) {
        let before = self.scope.folders.clone();
        let target = match Args::parse(words, "").operands().first().copied() {
            _ if builtin == "popd" => {
                self.scope.folders = Rc::make_mut(&mut self.scope.folder_stack).pop().unwrap_or(before);
                return;
            }
            Some("-") => self.variable("OLDPWD").unwrap_or_else(|| UNKNOWN.to_owned()),
            Some("") => return,
            Some(target) => target.to_owned(),
            None => self.variable("HOME").unwrap_or_else(|| self.home()),
        };
        if builtin == "pushd" && self.spend(self.scope.folder_stack.len() / 16) {
            Rc::make_mut(&mut self.scope.folder_stack).push(before.clone());
        }
        self.assign("OLDPWD", vec![self.scope.folder().to_owned()], false);
        if self.scope.is_local() && is_known(&target) && !self.is_folder(&target) {
            self.scope.folders_if_failed.extend(before);
        }
        self.enter(&target);
    }

    fn source(&mut self, words: &[String], input: Input<'_>) -> String {
        let Some(path) = words.first() else { return String::new() };
        if crate::hazards::has_secret_name(path) || path.ends_with("/bin/activate") {
            self.has_loaded_secrets |= !path.ends_with("/activate");
            self.load_unseen_variables();
            return String::new();
        }
        match self.code_in(path, input) {
            Some(source) => self.script(&source, input),
            None => {
                self.scope.has_unseen_variables = true;
                UNKNOWN.to_owned()
            }
        }
    }

    fn read_variables(&mut self, builtin: &str, words: &[String], input: Input<'_>) {
        let args = Args::parse(words, if builtin == "read" { "-a -d -n -N -p -t -u -i" } else { "-d -n -O -s -u" });
        let mut names = [args.operands(), args.values("-a")].concat();
        let line = input.and_then(|text| text.lines().next()).filter(|_| builtin == "read" && names.len() <= 1);
        let value = line
            .filter(|_| !args.has("-a -n -N -u"))
            .map_or_else(|| derived_from(input), |line| line.trim().to_owned());
        if names.is_empty() || builtin == "getopts" {
            names.extend(["REPLY", "MAPFILE", "OPTARG"]);
        }
        names.into_iter().for_each(|name| self.assign(name, vec![value.clone()], false));
    }
}
