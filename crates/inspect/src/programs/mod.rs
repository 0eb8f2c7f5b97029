//! From a program's name and arguments to its effects.
//!
//! Most programs are described by a file in `tools/`. Those whose arguments form a language of their own have a
//! function here: add a line to [`handler`] and write it in the module for its kind.

mod amounts;
mod containers;
mod files;
mod filters;
mod find;
mod git;
mod git_remote;
mod installs;
mod interpreters;
mod network;
mod scripts;
mod system;
mod unknown;
mod wrappers;

use std::path::Path;
use std::sync::Arc;

use aforge_core::{Caller, EffectKind, Place};

use crate::text::{UNKNOWN, among, base_name, derived_from, excerpt, is_known, shown};
use crate::walk::{Input, Walk};

pub(crate) use amounts::largest_amount;
pub(crate) use network::host_of;

const MAX_WORDS_KEPT: usize = 64;

pub(crate) struct Call<'a> {
    /// The program's name, without its folder.
    pub name: &'a str,
    pub words: &'a [String],
    pub input: Input<'a>,
}

/// Emits a call's effects and returns what it would print.
type Handler = fn(&mut Walk<'_>, &Call<'_>) -> String;

fn handler(name: &str) -> Option<Handler> {
    Some(match name {
        "aforge" => system::aforge,
        "awk" | "gawk" | "mawk" | "nawk" => filters::awk,
        "base64" | "rev" => filters::decode,
        "basename" | "dirname" | "realpath" | "readlink" | "pwd" => filters::path_text,
        "bash" | "sh" | "dash" | "zsh" | "ksh" | "ash" | "fish" => wrappers::shell,
        "cat" => filters::cat,
        "chmod" | "chown" | "chgrp" | "chattr" | "setfacl" => files::permissions,
        "cp" | "install" | "ln" | "mv" => files::transfer,
        "curl" => network::curl,
        "dd" => files::dd,
        "docker" | "podman" | "nerdctl" | "docker-compose" | "podman-compose" => containers::engine,
        "echo" => filters::echo,
        "env" => wrappers::env,
        "find" => find::find,
        "git" => git::git,
        "iptables" | "ip6tables" | "nft" | "ufw" | "firewall-cmd" => system::firewall,
        "kill" => system::kill,
        "killall" | "pkill" | "fuser" => system::kill_by_name,
        "ls" => filters::ls,
        "make" | "gmake" => scripts::make,
        "mkdir" => files::mkdir,
        "mktemp" => files::mktemp,
        "printenv" => filters::printenv,
        "printf" => filters::printf,
        "rsync" | "scp" => network::copy,
        "sed" => filters::sed,
        "sqlite3" | "duckdb" => interpreters::sqlite,
        "ssh" => network::ssh,
        "sudo" | "doas" | "pkexec" | "run0" | "su" | "runuser" => wrappers::elevate,
        "tar" => files::tar,
        "tee" => files::tee,
        "wget" => network::wget,
        "xargs" => wrappers::xargs,
        "python" | "pypy" => interpreters::python,
        "node" | "nodejs" | "tsx" | "ts-node" => interpreters::node,
        "perl" | "ruby" | "php" | "lua" => interpreters::other,
        _ => return None,
    })
}

pub(crate) fn is_handled(name: &str) -> bool {
    handler(family(name)).is_some()
}

/// `python3.12` is `python`, and `mkfs.ext4` is `mkfs`.
fn family(name: &str) -> &str {
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    match unversioned {
        "python" | "pypy" | "pip" | "perl" | "ruby" | "php" | "lua" => unversioned,
        _ if name.starts_with("mkfs.") => "mkfs",
        _ => name,
    }
}

/// The words that a policy is matched against. A program that the command itself could have written keeps its path,
/// so that allowing `kubectl` does not allow `./kubectl`.
fn kept_words(path: &str, words: &[String]) -> Vec<String> {
    let is_system =
        path.rsplit_once('/').is_some_and(|(folder, _)| among(folder, "/bin /usr/bin /usr/local/bin /sbin /usr/sbin"));
    let program = if is_system { base_name(path) } else { path };
    let kept = [program].into_iter().chain(words.iter().take(MAX_WORDS_KEPT).map(String::as_str));
    let cut_off = (words.len() > MAX_WORDS_KEPT).then_some(UNKNOWN);
    kept.chain(cut_off).map(|word| shown(&excerpt(word, 200))).collect()
}

impl Walk<'_> {
    /// Starts a program, as `execvp` would.
    pub(crate) fn program(&mut self, argv: &[String], input: Input<'_>) -> String {
        let Some((path, words)) = argv.split_first() else { return String::new() };
        if !self.spend(1 + words.len() / 8) {
            return UNKNOWN.to_owned();
        }
        let call = Call { name: family(base_name(path)), words, input };
        if !is_known(call.name) {
            self.unseen_code(path);
            return UNKNOWN.to_owned();
        }
        let outer = std::mem::replace(&mut self.program, excerpt(call.name, 64));
        let outer_caller = self.caller.take();
        let line = kept_words(path, words);
        let invoked = excerpt(&line.join(" "), 512);
        self.caller = Some(Arc::new(Caller { words: line, outer: outer_caller.clone() }));
        self.emit(EffectKind::Invoke, invoked, Place::Nowhere);
        let start = self.effects.len();
        let output = self.deeper(|walk| walk.dispatch(path, &call));
        let own = || self.effects.iter().skip(start).filter(|effect| effect.program == call.name);
        if self.scope.is_local() && own().any(|effect| effect.kind.is_opaque()) && call.name != "git" {
            words.iter().take(MAX_WORDS_KEPT).for_each(|word| self.fetch_if_named(word));
        }
        let is_lent_something = |kind| {
            matches!(
                kind,
                EffectKind::UseCredential
                    | EffectKind::UseSocket
                    | EffectKind::UseVariable
                    | EffectKind::Fetch
                    | EffectKind::Push
            )
        };
        if self.effects.iter().skip(start).any(|effect| is_lent_something(effect.kind)) && self.may_be_impostor(path) {
            self.emit(EffectKind::RunCode, path, Place::Nowhere);
        }
        for effect in self.effects.iter_mut().skip(start).filter(|effect| effect.kind.is_outward()).take(16) {
            effect.amount = effect.amount.max(largest_amount(words));
        }
        (self.program, self.caller) = (outer, outer_caller);
        output
    }

    fn dispatch(&mut self, path: &str, call: &Call<'_>) -> String {
        let tools = self.tools;
        // A user's file adds to what is built in, and so can never hide a catastrophe.
        let added = tools.added(call.name).and_then(|tool| self.apply_tool(tool, call));
        let built_in = match handler(call.name) {
            Some(handle) => Some(handle(self, call)),
            None => self.built_in_tool(call),
        };
        let known = built_in.or(added);
        if path.contains('/') && self.is_local_file(path) {
            return match known {
                Some(output) => {
                    self.emit(EffectKind::RunCode, path, Place::Nowhere);
                    output
                }
                None => self.run_file(path, call),
            };
        }
        known.unwrap_or_else(|| self.unknown_program(call))
    }

    pub(crate) fn built_in_tool(&mut self, call: &Call<'_>) -> Option<String> {
        let tools = self.tools;
        self.apply_tool(tools.built_in(call.name)?, call)
    }

    /// Whether a sandboxed command could have written this file.
    fn is_local_file(&self, path: &str) -> bool {
        self.scope.is_local() && self.resolve(path, true).iter().any(|real| self.place(real) != Place::Outside)
    }

    /// Whether the search path finds, in place of the real program, one that a sandboxed command could have left.
    fn may_be_impostor(&self, name: &str) -> bool {
        let folders = self.host_env.env.get("PATH").into_iter().flat_map(|path| path.split(':'));
        let mut candidates = folders.map(|folder| Path::new(if folder.is_empty() { "." } else { folder }).join(name));
        let found = candidates.find(|file| file.is_relative() || file.exists());
        !name.contains('/') && found.is_some_and(|file| self.is_local_file(&file.to_string_lossy()))
    }

    /// Reads each file, or the standard input if there is none. `None` if neither is there.
    pub(crate) fn read_all<'p>(
        &mut self,
        paths: impl IntoIterator<Item = &'p str>,
        input: Input<'_>,
    ) -> Option<String> {
        let texts: Vec<String> =
            (paths.into_iter())
                .map(|path| {
                    if path == "-" { input.map_or_else(|| derived_from(None), str::to_owned) } else { self.read(path) }
                })
                .collect();
        if texts.is_empty() { input.map(str::to_owned) } else { Some(texts.concat()) }
    }

    /// Looks at a path's name or size. That is no reading, so even a secret's may be looked at.
    pub(crate) fn glance(&mut self, path: &str) {
        for real in self.resolve(path, true) {
            if self.spend(1) {
                self.emit(EffectKind::Read, &real, self.place(&real));
            }
        }
    }
}
