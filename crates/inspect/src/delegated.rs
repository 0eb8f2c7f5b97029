//! The effects of an agent's own tools, which the agent carries out itself.

use std::path::Path;
use std::sync::Arc;

use aforge_core::{Callee, Caller, Digest, EffectKind, Hints, Place, ServerCall, ToolStep};

use crate::hazards::matches_any;
use crate::text::{UNKNOWN, excerpt};
use crate::walk::Walk;

/// Where agents keep their own plans, notes and long outputs, from the home.
const AGENTS_NOTES: &str = ".claude/plans/* .claude/projects/*/memory/* .gemini/tmp/* .copilot/session-state/*";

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
                // The engine knows which of the project's files hold secrets, and adds those that this would show.
                ToolStep::Include(_) => {}
                ToolStep::Write(path) => self.write(path, UNKNOWN, false),
                ToolStep::Edit(path) => self.change(EffectKind::Edit, path),
                ToolStep::Delete(path) => self.change(EffectKind::Delete, path),
                ToolStep::Fetch(url) => self.request(url, "GET", false),
                ToolStep::Call(arguments) => self.agents_call(name, arguments),
                // The memory is aforge's own, so a change to it touches no file of the user's.
                ToolStep::Memory(_) => {}
            }
        }
    }

    /// An action with no effect of its own. A policy can still match its words.
    pub(crate) fn inert(&mut self, words: &[&str]) {
        let words: Vec<String> = words.iter().map(|word| excerpt(word, 200)).collect();
        self.program = words.first().cloned().unwrap_or_default();
        self.caller = Some(Arc::new(Caller { words: words.clone(), outer: None }));
        self.emit(EffectKind::Invoke, words.join(" "), Place::Nowhere);
    }

    fn is_agents_note(&self, path: &str) -> bool {
        self.resolve(path, true).iter().all(|real| {
            let in_home = Path::new(real).strip_prefix(&self.host_env.home);
            in_home.is_ok_and(|rest| matches_any(AGENTS_NOTES, &rest.to_string_lossy()))
        })
    }

    /// No sandbox hides anything from these tools, so reading a folder reads the secrets beneath it.
    pub(crate) fn search(&mut self, path: &str) {
        self.read(path);
        let host_env = self.host_env;
        for real in self.resolve(path, true) {
            let process = real.strip_prefix("/proc").map(|rest| rest.split('/').nth(1).unwrap_or_default());
            if process.is_some_and(|name| name.ends_with("self") || name.chars().all(|c| c.is_ascii_digit())) {
                self.emit(EffectKind::ReadSecret, &real, Place::Outside);
            }
            let private = if host_env.home.starts_with(&real) { host_env.home_view().private.as_slice() } else { &[] };
            let mut beneath =
                host_env.hidden.iter().chain(&host_env.own).chain(private).filter(|secret| secret.starts_with(&real));
            if let Some(secret) = beneath.find(|secret| secret.exists()) {
                self.emit(EffectKind::ReadSecret, secret.to_string_lossy(), host_env.place(secret));
            }
        }
    }

    fn agents_call(&mut self, name: &str, arguments: &str) {
        self.server_call(&ServerCall {
            server: String::new(),
            tool: name.splitn(3, "__").last().unwrap_or(name).to_owned(),
            name: name.to_owned(),
            arguments: serde_json::from_str(arguments).unwrap_or_default(),
            input: Digest::of_bytes(&[]),
            declared: None,
            hints: Hints::default(),
            callee: Callee::default(),
        });
    }
}
