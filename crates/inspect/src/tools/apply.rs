//! Finds the first rule of a tool that fits a call, and carries out its steps.

use aforge_core::{Catastrophe, DatabaseLogin, EffectKind, Place};

use super::format::{Rule, Selector, Step, Tool, Verb};
use crate::args::Args;
use crate::code::{Database, switches_database};
use crate::databases::{Connection, ServerKind};
use crate::hazards::{self, matches_any};
use crate::programs::{Call, host_of};
use crate::text::{DOWNLOADED, SOME_FILES, SOME_NAME, UNKNOWN, among, derived_from, is_known};
use crate::walk::Walk;

/// A call that a rule fits.
struct Fit<'a> {
    tool: &'a Tool,
    call: &'a Call<'a>,
    args: Args<'a>,
    /// How many operands the rule's words used up.
    matched: usize,
}

impl Fit<'_> {
    /// Returns the first word that is a URL.
    fn url(&self) -> Option<&String> {
        let is_scheme = |scheme: &str| scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
        self.call.words.iter().find(|word| word.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme)))
    }
}

impl Rule {
    fn fit<'a>(&self, tool: &'a Tool, call: &'a Call<'a>, args: &Args<'a>) -> Option<Fit<'a>> {
        if !self.names.is_empty() && !among(call.name, &self.names) {
            return None;
        }
        let (flags, words): (Vec<&str>, Vec<&str>) =
            self.when.split_ascii_whitespace().partition(|word| word.starts_with(['-', '!']));
        let (mut matched, mut skipping) = (0, false);
        for word in words {
            let choices = word.replace('|', " ");
            let fits = |index: &usize| args.operand(*index).is_some_and(|operand| matches_any(&choices, operand));
            match word {
                "..." => skipping = true,
                "." => args.operand(matched).is_none().then_some(())?,
                _ if std::mem::take(&mut skipping) => matched = (matched..matched + 32).find(fits)? + 1,
                _ => matched = Some(matched).filter(fits)? + 1,
            }
        }
        let starts_command = self.does.iter().find_map(|step| match (step.verb, &step.object) {
            (
                Verb::Exec | Verb::ExecRemote | Verb::ExecPackage | Verb::Script,
                Some(Selector::Operands { first, .. }),
            ) => Some(first),
            (Verb::Shell, Some(Selector::Operands { first, only: false })) => Some(first),
            _ => None,
        });
        let args = args.clone().before_operand(starts_command.map_or(usize::MAX, |first| matched + first));
        let holds = |condition: &&str| {
            let (names, values) =
                condition.trim_start_matches('!').split_once('=').unwrap_or((condition.trim_start_matches('!'), ""));
            let (names, values) = (names.replace('|', " "), values.replace('|', " "));
            let present = if values.is_empty() {
                args.has(&names)
            } else {
                args.values(&names).iter().any(|value| matches_any(&values, value))
            };
            present != condition.starts_with('!')
        };
        flags.iter().all(holds).then_some(Fit { tool, call, args, matched })
    }
}

impl Walk<'_> {
    /// `None` if no rule fits.
    pub(crate) fn apply_tool(&mut self, tool: &Tool, call: &Call<'_>) -> Option<String> {
        let args = Args::parse(call.words, &tool.takes_value);
        let Some((rule, fit)) = tool.rules.iter().find_map(|rule| Some((rule, rule.fit(tool, call, &args)?))) else {
            return args.asks_for_help().then(|| UNKNOWN.to_owned());
        };
        let takes_no_files = rule.when.is_empty() && rule.does.iter().all(|step| step.object.is_none());
        if fit.args.asks_for_help() || (takes_no_files && call.words.first().is_some_and(|first| first == "help")) {
            return Some(UNKNOWN.to_owned());
        }
        let (start, mut output) = (self.effects.len(), derived_from(call.input));
        self.in_folder(fit.args.value(&tool.folder), |walk| {
            for step in &rule.does {
                output = walk
                    .explaining(&rule.why, &rule.instead, |walk| walk.step(step, &fit))
                    .unwrap_or(std::mem::take(&mut output));
            }
            let does =
                |wanted: fn(EffectKind) -> bool| walk.effects.iter().skip(start).any(|effect| wanted(effect.kind));
            let (reaches_out, builds) = (does(EffectKind::is_outward), does(EffectKind::is_opaque));
            let is_needed = |step: &&Step| reaches_out || (builds && step.verb == Verb::Effect(EffectKind::UseCache));
            if walk.scope.is_local() {
                tool.uses.iter().filter(is_needed).for_each(|step| drop(walk.step(step, &fit)));
            }
        });
        Some(output)
    }

    fn select(&self, selector: &Selector, fit: &Fit<'_>) -> Vec<String> {
        let operands = fit.args.operands().into_iter().skip(fit.matched).map(str::to_owned);
        match selector {
            Selector::Operands { first, only } => {
                operands.skip(*first).take(if *only { 1 } else { usize::MAX }).collect()
            }
            Selector::Last => operands.rev().take(1).collect(),
            Selector::Flags(names) => fit.args.values(names).into_iter().map(str::to_owned).collect(),
            Selector::Variable(name) => {
                self.host_env.env.get(name).filter(|value| !value.is_empty()).cloned().into_iter().collect()
            }
            Selector::Literal(text) => {
                vec![text.strip_prefix('~').map_or_else(|| text.clone(), |rest| self.home() + rest)]
            }
        }
    }

    /// Returns the value of the first selector that has one.
    fn first_value(&self, selectors: &[Selector], fit: &Fit<'_>) -> Option<String> {
        selectors.iter().find_map(|selector| match selector {
            Selector::Variable(name) => self
                .variable(name)
                .filter(|value| !value.is_empty() && (is_known(value) || self.scope.variables.contains_key(name))),
            _ => self.select(selector, fit).pop(),
        })
    }

    fn host(&self, fit: &Fit<'_>) -> String {
        let named = fit.url().cloned().or_else(|| self.first_value(&fit.tool.host, fit));
        let host = named.unwrap_or_else(|| fit.call.name.to_owned());
        let name = if host.starts_with('/') { "localhost" } else { host_of(&host) };
        match self.first_value(&fit.tool.port, fit).filter(|port| port.parse::<u16>().is_ok()) {
            Some(port) if aforge_core::split_port(name).1.is_none() => {
                format!("{}:{port}", if name.is_empty() { "localhost" } else { name })
            }
            _ => host,
        }
    }

    /// Returns the database that the call names, if the tool is a client that works in one.
    fn connection(&self, fit: &Fit<'_>) -> Option<Connection> {
        if fit.tool.database.is_empty() || fit.tool.migrates() {
            return None;
        }
        if let Some(url) = fit.url() {
            return Connection::to_local(url);
        }
        let user = self.first_value(&fit.tool.user, fit);
        let login = DatabaseLogin { user, database: self.first_value(&fit.tool.database, fit) };
        let socket_folder = self.first_value(&fit.tool.host, fit).filter(|host| host.starts_with('/'));
        let is_mysql = ServerKind::named(fit.call.name) == Some(ServerKind::Mysql);
        Some(Connection { address: self.host(fit), socket_folder, login, is_mysql })
    }

    fn reach(&mut self, kind: EffectKind, fit: &Fit<'_>) {
        let is_in_database = matches!(kind, EffectKind::Fetch | EffectKind::Change | EffectKind::Destroy);
        if is_in_database && fit.tool.migrates() && self.contact_projects_databases(kind, fit.call.words) {
            return;
        }
        match self.connection(fit) {
            Some(connection) => self.contact_database(kind, &connection),
            None => self.contact(kind, &self.host(fit)),
        }
    }

    /// Returns what the step prints, if it decides that.
    fn step(&mut self, step: &Step, fit: &Fit<'_>) -> Option<String> {
        let objects = step.object.as_ref().map(|selector| self.select(selector, fit));
        let command = match step.object {
            Some(Selector::Operands { first, .. }) => fit.args.words_from(fit.matched + first),
            _ => &[],
        };
        let (input, each) = (fit.call.input, objects.iter().flatten().filter(|object| *object != "-"));
        let verb = match step.verb {
            verb if !fit.args.has(&fit.tool.dry_run) => verb,
            Verb::Effect(kind) if kind.is_outward() => Verb::Effect(EffectKind::Fetch),
            Verb::Guess => Verb::Effect(EffectKind::Fetch),
            Verb::Effect(kind) if kind.changes_files() || kind == EffectKind::Administer => return None,
            Verb::Void(_) | Verb::Fill | Verb::Install | Verb::Empty | Verb::Format => return None,
            verb => verb,
        };
        match verb {
            Verb::Effect(EffectKind::Read) => {
                return self.read_all(each.map(String::as_str), input).map(|text| derived_from(Some(&text)));
            }
            Verb::Effect(kind) if kind.is_outward() => self.reach(kind, fit),
            Verb::Effect(kind) if objects.is_none() => drop(self.emit(kind, fit.call.name, Place::Nowhere)),
            Verb::Effect(EffectKind::Overwrite) => each.for_each(|path| self.write(path, &derived_from(input), false)),
            Verb::Effect(kind) if kind.changes_files() => each.for_each(|path| self.change(kind, path)),
            Verb::Effect(kind) => each.for_each(|object| self.uses(kind, object)),
            Verb::Void(Catastrophe::DropData) if let Some(connection) = self.connection(fit) => {
                self.drop_database(&Database::Named(connection))
            }
            Verb::Void(catastrophe) => {
                self.catastrophe(EffectKind::Destroy, fit.call.name, Place::Nowhere, catastrophe)
            }
            Verb::Look => each.for_each(|path| self.look(path)),
            Verb::Glance => each.for_each(|path| self.glance(path)),
            Verb::Fill => each.for_each(|folder| self.change_within(EffectKind::Edit, folder)),
            Verb::Install => each.for_each(|manager| self.install(manager)),
            Verb::Sign => self.may_sign(),
            Verb::Empty => each.for_each(|folder| self.change_within(EffectKind::Delete, folder)),
            Verb::Format => each.for_each(|path| self.format(path)),
            Verb::Exec => return Some(self.program(command, input)),
            Verb::ExecPackage => return Some(self.package_program(command, input)),
            Verb::ExecRemote => return Some(self.on_host(&self.host(fit), |walk| walk.program(command, input))),
            Verb::Script => self.package_script(command),
            Verb::Shell if matches!(step.object, Some(Selector::Operands { only: false, .. })) => {
                return Some(self.script_in_child(&command.join(" "), vec!["sh".to_owned()], input));
            }
            Verb::Shell => {
                return Some(each.map(|source| self.script_in_child(source, vec!["sh".to_owned()], input)).collect());
            }
            Verb::Sql | Verb::SqlFile => {
                let mut sources: Vec<String> = each.cloned().collect();
                if verb == Verb::SqlFile {
                    sources = sources.iter().map(|path| self.text_of(path)).collect();
                }
                sources.extend(input.filter(|_| objects.is_none()).map(str::to_owned));
                // One `-c` can connect to another database for the next.
                let switches = fit.call.words.iter().chain(&sources).any(|text| switches_database(text));
                let database = match self.connection(fit) {
                    Some(connection) if switches => Database::Server(connection.address),
                    Some(connection) => Database::Named(connection),
                    None => Database::Server(self.host(fit)),
                };
                self.reach(EffectKind::Fetch, fit);
                sources.iter().for_each(|source| self.sql(source, &database));
            }
            Verb::Guess => self.guess_service_call(&fit.args, &self.host(fit)),
            Verb::Prints => {
                return objects?.pop().map(|what| match what.as_str() {
                    "name" => format!("{SOME_NAME}\n"),
                    "files" => SOME_FILES.to_owned(),
                    _ => DOWNLOADED.to_owned(),
                });
            }
        }
        None
    }

    fn format(&mut self, path: &str) {
        if hazards::is_disk(path) || path.starts_with("/dev/") && !hazards::is_stream(path) {
            self.catastrophe(EffectKind::Overwrite, path, Place::Outside, Catastrophe::Device);
        } else if self.exists(path) || !is_known(path) {
            self.change(EffectKind::Overwrite, path);
        }
    }

    /// Gives unseen code the caches of the project's own package managers, since a hook or a script may start one.
    pub(crate) fn use_project_caches(&mut self) {
        let Some(project) = &self.host_env.project else { return };
        if !self.effects.iter().any(|effect| effect.kind.is_opaque()) {
            return;
        }
        for cache in self.tools.caches_for(&project.root) {
            let folder = crate::real_path(&self.host_env.home.join(cache));
            if folder.is_dir() {
                self.emit(EffectKind::UseCache, folder.to_string_lossy(), self.host_env.place(&folder));
            }
        }
    }

    /// Records a need, such as a credential or a cache. One that is not there is not asked for.
    pub(crate) fn uses(&mut self, kind: EffectKind, object: &str) {
        if kind == EffectKind::UseVariable {
            let names = self
                .host_env
                .env
                .keys()
                .filter(|name| aforge_core::is_secret_variable(name) && matches_any(object, name));
            return names.for_each(|name| _ = self.emit(kind, name, Place::Nowhere));
        }
        for real in self.resolve(object, true).iter().filter(|real| is_known(real)) {
            if kind == EffectKind::UseCache || self.exists(real) {
                self.emit(kind, real, self.place(real));
            }
        }
    }
}
