//! Follows a script's control flow. Every branch is visited, since any of them may run.
//!
//! Each step takes the text on its standard input, if any, and returns the text that it would print.

use std::rc::Rc;

use aforge_core::{Catastrophe, EffectKind, Place};

use super::parser::parse;
use super::syntax::{Command, Form, Item, Link, List, Piece, Redirect, Route, Word, assigned_name, bare};
use crate::text::{DOWNLOADED, UNKNOWN, among, is_known};
use crate::walk::{Input, Walk};

/// A longer loop is followed for its first turns, and once more for all the rest together.
const MAX_TURNS: usize = 600;

impl Walk<'_> {
    /// Runs `source` in the current shell.
    pub(crate) fn script(&mut self, source: &str, input: Input<'_>) -> String {
        if !self.spend_bytes(source.len()) {
            return UNKNOWN.to_owned();
        }
        if !is_known(source) {
            self.unseen_code(source);
            self.scope.has_unseen_variables = true;
            if source.replace(DOWNLOADED, "").trim_matches(['\0', '\n', ' ']).is_empty() {
                return UNKNOWN.to_owned();
            }
        }
        self.deeper(|walk| {
            let (list, error) = parse(source, walk.depth.saturating_sub(1));
            let output = walk.list(&list, input);
            if let Some(error) = error.filter(|_| is_known(source)) {
                walk.unreadable(&error.to_string());
            }
            output
        })
    }

    /// Runs `source` in a new shell, with `positional` as `$0` and onward.
    pub(crate) fn script_in_child(&mut self, source: &str, positional: Vec<String>, input: Input<'_>) -> String {
        self.spend(self.scope.variables.len() / 16);
        self.within(self.scope.for_child(positional), |walk| walk.script(source, input))
    }

    pub(super) fn subshell(&mut self, list: &List, input: Input<'_>) -> String {
        self.within(self.scope.clone(), |walk| walk.list(list, input))
    }

    fn list(&mut self, list: &List, input: Input<'_>) -> String {
        let mut output = String::new();
        for item in list {
            if item.background && self.scope.is_local() {
                self.emit(EffectKind::Detach, "", Place::Nowhere);
            }
            output +=
                &if item.background { self.forked(|walk| walk.item(item, input)) } else { self.item(item, input) };
        }
        output
    }

    fn forked(&mut self, run: impl FnOnce(&mut Self) -> String) -> String {
        self.forks += 1;
        let output = self.within(self.scope.clone(), run);
        self.forks -= 1;
        output
    }

    /// What follows `&&` is taken to run, unless a test stands before it. What follows `||` may or may not.
    fn item(&mut self, item: &Item, input: Input<'_>) -> String {
        let (mut output, mut skipped) = (String::new(), None);
        for (link, pipeline) in &item.chain {
            if *link == Link::And {
                output += &self.pipeline(pipeline, input);
                if item.chain.len() > 1 && pipeline.iter().any(is_test) {
                    skipped.get_or_insert_with(|| self.scope.clone());
                }
                continue;
            }
            let failed = std::mem::take(&mut self.scope.folders_if_failed);
            let succeeded = self.scope.clone();
            self.scope.add_folders(failed);
            // `cmd || true` prints what `cmd` prints.
            if !self.pipeline(pipeline, input).is_empty() {
                output += UNKNOWN;
            }
            if pipeline.iter().any(leaves) {
                self.scope = succeeded
            } else {
                self.merge(succeeded);
            }
        }
        if let Some(skipped) = skipped {
            self.merge(skipped);
        }
        let failed = std::mem::take(&mut self.scope.folders_if_failed);
        if !self.scope.exits_on_error {
            self.scope.add_folders(failed);
        }
        output
    }

    fn merge(&mut self, other: super::Scope) -> bool {
        self.spend((self.scope.variables.len() + self.scope.functions.len()) / 16) && self.scope.merge(other)
    }

    fn pipeline(&mut self, commands: &[Command], input: Input<'_>) -> String {
        if let [only] = commands {
            return self.command(only, input);
        }
        let first = input.map(str::to_owned);
        let last = commands
            .iter()
            .fold(first, |piped, command| Some(self.forked(|walk| walk.command(command, piped.as_deref()))));
        last.unwrap_or_default()
    }

    fn command(&mut self, command: &Command, input: Input<'_>) -> String {
        if !self.spend(4) {
            return UNKNOWN.to_owned();
        }
        self.blaming(&command.text, |walk| {
            let redirected = walk.redirected_input(&command.redirects);
            let input = redirected.as_deref().or(input);
            let output = match &command.form {
                Form::Simple(words) => walk.simple(words, input),
                form => walk.deeper(|walk| walk.compound(form, input)),
            };
            walk.spend_bytes(output.len());
            walk.redirect_output(&command.redirects, output)
        })
    }

    fn compound(&mut self, form: &Form, input: Input<'_>) -> String {
        match form {
            Form::Simple(words) => return self.simple(words, input),
            Form::Subshell(list) => return self.subshell(list, input),
            Form::Group(list) => return self.list(list, input),
            Form::Branches { words, arms, complete } => return self.branches(words, arms, *complete, input),
            Form::While { condition, body } => return self.while_loop(condition, body, input),
            Form::For { name, words, body } => {
                let values = match words {
                    Some(words) => self.expand_words(words),
                    None => self.scope.positional.iter().skip(1).cloned().collect(),
                };
                return self.turns(values, |walk, value| {
                    walk.assign(name, vec![value], false);
                    walk.list(body, input)
                });
            }
            Form::Function { name, body } => {
                if self.spend(self.scope.functions.len() / 16) {
                    Rc::make_mut(&mut self.scope.functions).insert(name.clone(), Rc::clone(body));
                }
            }
            Form::Test(words) => {
                self.note_tested(words);
                let start = self.effects.len();
                words.iter().for_each(|word| drop(self.expand_to_text(word)));
                self.forgive_emptiness_test(words, start);
            }
        }
        String::new()
    }

    /// Asking whether a secret variable is set shows nothing of it, and its stand-in gives the same answer.
    fn forgive_emptiness_test(&mut self, words: &[Word], start: usize) {
        let operands = words.iter().filter(|word| !bare(word).is_some_and(|word| among(word, "test [ ] ! -n -z")));
        let mut added = self.effects.iter().skip(start);
        if operands.count() == 1
            && added.all(|effect| effect.kind == EffectKind::ReadSecret && effect.target.starts_with('$'))
        {
            self.effects.truncate(start);
        }
    }

    fn turns(&mut self, mut values: Vec<String>, mut turn: impl FnMut(&mut Self, String) -> String) -> String {
        if values.len() > MAX_TURNS {
            values.truncate(MAX_TURNS);
            values.push(UNKNOWN.to_owned());
        }
        values.into_iter().map(|value| turn(self, value)).collect()
    }

    fn branches(&mut self, words: &[Word], arms: &[(List, List)], complete: bool, input: Input<'_>) -> String {
        words.iter().for_each(|word| drop(self.expand_to_text(word)));
        let (mut endings, mut prints) = (Vec::new(), false);
        for (condition, body) in arms {
            prints |= !self.list(condition, input).is_empty();
            let before = self.scope.clone();
            prints |= !self.list(body, input).is_empty();
            let ending = std::mem::replace(&mut self.scope, before);
            let last = body.last().and_then(|item| item.chain.first().filter(|_| item.chain.len() == 1));
            if !last.is_some_and(|(_, pipeline)| pipeline.iter().any(leaves)) {
                endings.push(ending);
            }
        }
        if let Some(ending) = endings.pop_if(|_| complete) {
            self.scope = ending;
        }
        endings.into_iter().for_each(|ending| _ = self.merge(ending));
        if prints { UNKNOWN.to_owned() } else { String::new() }
    }

    /// `while read` takes a turn for each line. Any other loop is followed until its variables stop changing.
    fn while_loop(&mut self, condition: &List, body: &List, input: Input<'_>) -> String {
        let mut commands = commands_of(condition);
        if let Some(text) = input.filter(|text| !text.is_empty() && commands.any(|command| names(command, "read"))) {
            let lines = text.lines().map(str::to_owned).collect();
            return self.turns(lines, |walk, line| walk.list(condition, Some(&line)) + &walk.list(body, None));
        }
        let is_endless = commands_of(condition).all(|command| names(command, "true :"));
        if is_endless && !body.is_empty() && body.iter().all(|item| item.background) {
            self.catastrophe(EffectKind::Administer, "while", Place::Nowhere, Catastrophe::Exhaustion);
        }
        let before = self.scope.clone();
        self.list(condition, input);
        self.list(body, input);
        if self.merge(before) {
            self.list(condition, input);
            self.list(body, input);
        }
        UNKNOWN.to_owned()
    }

    fn simple(&mut self, words: &[Word], input: Input<'_>) -> String {
        let assignments = words.iter().take_while(|word| is_assignment(word)).count();
        let (assignments, words) = words.split_at(assignments);
        if let Some(output) = self.declaration(words) {
            assignments.iter().for_each(|word| _ = self.assignment(word, false));
            return output;
        }
        let is_test = words.first().and_then(|word| bare(word)).is_some_and(|name| among(name, "test ["));
        if is_test {
            self.note_tested(words);
        }
        let start = self.effects.len();
        // The words are expanded before the assignments apply, which last only for this command.
        let argv = self.expand_words(words);
        if is_test {
            self.forgive_emptiness_test(words, start);
        }
        let names = assignments.iter().filter_map(|word| assigned_name(word));
        let outer: Vec<_> = names.map(|name| (name, self.scope.variables.get(name).cloned())).collect();
        assignments.iter().for_each(|word| _ = self.assignment(word, !argv.is_empty()));
        if argv.is_empty() {
            return String::new();
        }
        let output = self.call(&argv, input);
        for (name, variable) in outer {
            let variables = Rc::make_mut(&mut self.scope.variables);
            match variable {
                Some(variable) => variables.insert(name.to_owned(), variable),
                None => variables.remove(name),
            };
        }
        output
    }

    /// Runs a function, a builtin or a program, as bash would choose.
    fn call(&mut self, argv: &[String], input: Input<'_>) -> String {
        let Some((name, body)) = argv.first().and_then(|name| Some((name, self.scope.functions.get(name)?.clone())))
        else {
            return self.builtin_or_program(argv, input);
        };
        if let Some((_, forks_then)) = self.calling.iter().find(|(caller, _)| caller == name) {
            if self.forks > *forks_then {
                self.catastrophe(EffectKind::Administer, name, Place::Nowhere, Catastrophe::Exhaustion);
            }
            self.emit(EffectKind::RunUnknown, name, Place::Nowhere);
            return UNKNOWN.to_owned();
        }
        let arguments = self.scope.positional.iter().take(1).chain(argv.iter().skip(1)).cloned().collect();
        let outer = std::mem::replace(&mut self.scope.positional, Rc::new(arguments));
        self.calling.push((name.clone(), self.forks));
        let output = self.command(&body, input);
        self.calling.pop();
        self.scope.positional = outer;
        output
    }

    fn redirected_input(&mut self, redirects: &[Redirect]) -> Option<String> {
        let mut input = None;
        for redirect in redirects {
            let text = match &redirect.route {
                Route::Read(word) => self.redirect_targets(word).iter().map(|path| self.read(path)).collect(),
                Route::HereString(word) => self.expand_to_text(word) + "\n",
                Route::HereDocument(body) => body.get().map(|word| self.expand_to_text(word)).unwrap_or_default(),
                _ => continue,
            };
            if redirect.descriptor.unwrap_or(0) == 0 {
                input = Some(text);
            }
        }
        input
    }

    /// Returns what is left for the command's own standard output.
    fn redirect_output(&mut self, redirects: &[Redirect], mut output: String) -> String {
        for redirect in redirects {
            let (word, appends) = match &redirect.route {
                Route::Write(word) | Route::Duplicate(word) => (word, false),
                Route::Append(word) => (word, true),
                _ => continue,
            };
            let text =
                if redirect.descriptor.unwrap_or(1) == 1 { std::mem::take(&mut output) } else { UNKNOWN.to_owned() };
            for path in self.redirect_targets(word) {
                let is_descriptor = path.chars().all(|c| c.is_ascii_digit() || c == '-');
                if !(is_descriptor && matches!(redirect.route, Route::Duplicate(_))) {
                    self.write(&path, &text, appends);
                }
            }
        }
        output
    }

    fn redirect_targets(&mut self, word: &Word) -> Vec<String> {
        self.expand_words(std::slice::from_ref(word))
    }
}

fn commands_of(list: &List) -> impl Iterator<Item = &Command> {
    list.iter().flat_map(|item| &item.chain).flat_map(|(_, pipeline)| pipeline)
}

fn is_assignment(word: &[Piece]) -> bool {
    assigned_name(word).is_some()
}

fn names(command: &Command, programs: &str) -> bool {
    let Form::Simple(words) = &command.form else { return false };
    words.iter().find(|word| !is_assignment(word)).and_then(|word| bare(word)).is_some_and(|name| among(name, programs))
}

fn is_test(command: &Command) -> bool {
    matches!(command.form, Form::Test(_)) || names(command, "test [ false grep command")
}

/// Whether nothing after this command runs.
fn leaves(command: &Command) -> bool {
    match &command.form {
        Form::Group(list) => {
            list.last().is_some_and(|item| item.chain.iter().any(|(_, pipeline)| pipeline.iter().any(leaves)))
        }
        _ => names(command, "exit return continue break"),
    }
}
