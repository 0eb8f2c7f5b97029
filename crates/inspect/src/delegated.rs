//! The effects of an agent's own tools, which the agent carries out itself.

use std::path::Path;
use std::sync::Arc;

use aforge_core::{Caller, Catastrophe, EffectKind, Place, ToolStep};
use serde_json::Value;

use crate::code::{Database, looks_like_sql};
use crate::hazards::matches_any;
use crate::programs::{DEPLOYS, DESTROYS, READS, largest_amount};
use crate::text::{UNKNOWN, among, excerpt};
use crate::walk::Walk;

/// Where agents keep their own plans, notes and long outputs, from the home.
const AGENTS_NOTES: &str = ".claude/plans/* .claude/projects/*/memory/* .gemini/tmp/* .copilot/session-state/*";

const REMOVES: &str = "remove rm del reset prune clear flush kill uninstall rollback cancel archive";
const SENDS: &str = "send email mail sms post reply forward tweet share invite message";
const CHANGES: &str =
    "update edit set put patch write modify replace rename move merge close approve apply execute exec
    run migrate restart stop scale upgrade import restore transfer refund charge pay payment payout grant push";
const ADDS: &str = "create add insert comment append new";

impl Walk<'_> {
    pub(crate) fn tool(&mut self, name: &str, steps: &[ToolStep]) {
        self.program = excerpt(name, 128);
        let words = [name].into_iter().chain(steps.iter().map(ToolStep::object)).map(|word| excerpt(word, 200));
        self.caller = Some(Arc::new(Caller { words: words.collect(), outer: None }));
        self.emit(EffectKind::Invoke, name, Place::Nowhere);
        for step in steps {
            match step {
                ToolStep::Write(path) | ToolStep::Edit(path) if self.is_agents_note(path) => {
                    self.emit(EffectKind::Edit, path, Place::Scratch);
                }
                ToolStep::List(path) => self.glance(path),
                ToolStep::Read(path) => self.search(path),
                ToolStep::Write(path) => self.write(path, UNKNOWN, false),
                ToolStep::Edit(path) => self.change(EffectKind::Edit, path),
                ToolStep::Delete(path) => self.change(EffectKind::Delete, path),
                ToolStep::Fetch(url) => self.request(url, "GET", false),
                ToolStep::Call(arguments) => self.server_call(name, arguments),
            }
        }
    }

    fn is_agents_note(&self, path: &str) -> bool {
        self.resolve(path, true).iter().all(|real| {
            let in_home = Path::new(real).strip_prefix(&self.site.home);
            in_home.is_ok_and(|rest| matches_any(AGENTS_NOTES, &rest.to_string_lossy()))
        })
    }

    /// No sandbox hides anything from these tools, so reading a folder reads the secrets beneath it.
    fn search(&mut self, path: &str) {
        self.read(path);
        let site = self.site;
        for real in self.resolve(path, true) {
            let process = real.strip_prefix("/proc").map(|rest| rest.split('/').nth(1).unwrap_or_default());
            if process.is_some_and(|name| name.ends_with("self") || name.chars().all(|c| c.is_ascii_digit())) {
                self.emit(EffectKind::ReadSecret, &real, Place::Outside);
            }
            let mut beneath = site.hidden.iter().chain(&site.own).filter(|secret| secret.starts_with(&real));
            if let Some(secret) = beneath.find(|secret| secret.exists()) {
                self.emit(EffectKind::ReadSecret, secret.to_string_lossy(), site.place(secret));
            }
        }
    }

    /// A call to an MCP server is judged by the verb in its name and by what its arguments hold.
    fn server_call(&mut self, name: &str, arguments: &str) {
        let (kind, start) = (kind_of_call(name), self.effects.len());
        let (value, mut texts) = (serde_json::from_str(arguments).unwrap_or(Value::Null), Vec::new());
        collect_texts("", &value, &mut texts);
        let says = |list: &str| words_of(name).iter().any(|word| among(word, list));
        let is_elsewhere = texts.iter().any(|(key, _)| among(key, "repo repository owner bucket project_id branch"));
        let mut is_explained = false;
        for (key, text) in texts {
            if among(&key, "command cmd script") {
                self.script_in_child(text, Vec::new(), None);
                self.emit(EffectKind::Change, name, Place::Remote).detail =
                    Some("runs a command that aforge cannot contain".to_owned());
            } else if (among(&key, "sql statement") || (key == "query" && !says("search list find")))
                && looks_like_sql(text)
            {
                self.sql(text, &Database::Server(name.to_owned()));
                is_explained |= kind != EffectKind::Destroy && says("sql query execute exec run");
            } else if !is_elsewhere && matches_any("*path *paths file files filename source destination", &key) {
                let path = text.strip_prefix('~').map_or_else(|| text.to_owned(), |rest| self.home() + rest);
                match kind {
                    EffectKind::Fetch => self.search(&path),
                    EffectKind::Send | EffectKind::Deploy => drop(self.read(&path)),
                    EffectKind::Destroy => self.change(EffectKind::Delete, &path),
                    _ => self.change(EffectKind::Overwrite, &path),
                }
                // A relative path starts at the server's own folder, which may be any.
                is_explained |= says("file files directory")
                    && !matches!(kind, EffectKind::Send | EffectKind::Deploy)
                    && path.starts_with('/');
            }
        }
        let kind = if is_explained { EffectKind::Fetch } else { kind };
        let drops = words_of(name).windows(2).any(|pair| {
            matches!(pair, [verb, noun] if among(verb, "drop") && among(noun, "table database schema collection"))
        });
        self.emit(kind, name, Place::Remote).catastrophe = drops.then_some(Catastrophe::DropData);
        let amount = largest_amount(&[arguments.to_owned()]);
        self.effects.iter_mut().skip(start).filter(|effect| effect.kind.is_outward()).for_each(|effect| {
            effect.amount = amount;
        });
    }
}

/// A destructive verb counts anywhere in the name. After a verb that reads, others are taken as nouns.
pub(crate) fn kind_of_call(name: &str) -> EffectKind {
    let worst_first = [
        (REMOVES, EffectKind::Destroy),
        (DEPLOYS, EffectKind::Deploy),
        (SENDS, EffectKind::Send),
        (CHANGES, EffectKind::Change),
        (ADDS, EffectKind::Push),
    ];
    let words = words_of(name);
    let says = |list: &str| words.iter().any(|word| among(word, list));
    let first_verb =
        words.iter().find(|word| among(word, READS) || worst_first.iter().any(|(list, _)| among(word, list)));
    match first_verb {
        _ if says(DESTROYS) || says("remove") => EffectKind::Destroy,
        Some(verb) if among(verb, READS) || (verb == "close" && says("browser page tab")) => EffectKind::Fetch,
        _ => worst_first.iter().find(|(list, _)| says(list)).map_or(EffectKind::Push, |(_, kind)| *kind),
    }
}

/// Splits `mcp__server__deleteRepo` into the tool's own words, leaving out the server's name where it is set apart.
pub(crate) fn words_of(name: &str) -> Vec<String> {
    let own = name.splitn(3, "__").last().unwrap_or(name);
    let mut spaced = String::new();
    for (before, c) in std::iter::once(' ').chain(own.chars()).zip(own.chars()) {
        spaced.extend((before.is_lowercase() && c.is_uppercase()).then_some('_'));
        spaced.push(c.to_ascii_lowercase());
    }
    spaced.split(|c: char| !c.is_alphanumeric()).map(str::to_owned).collect()
}

fn collect_texts<'a>(key: &str, value: &'a Value, texts: &mut Vec<(String, &'a str)>) {
    match value {
        Value::String(text) => texts.push((key.to_ascii_lowercase(), text)),
        Value::Array(items) => items.iter().for_each(|item| collect_texts(key, item, texts)),
        Value::Object(fields) => fields.iter().for_each(|(key, field)| collect_texts(key, field, texts)),
        _ => {}
    }
}
