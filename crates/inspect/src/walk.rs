//! The state of one inspection: the effects found so far, and the budget that bounds the search for more.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::Arc;

use aforge_core::{Caller, Catastrophe, Effect, EffectKind, Place};

use crate::HostEnv;
use crate::files::Made;
use crate::shell::{ExecutionHost, MAX_NESTING, Scope};
use crate::text::{DOWNLOADED, UNKNOWN, excerpt, shown};
use crate::tools::Catalog;

/// A simple command costs about five steps, and a path or 256 bytes of text cost one.
const MAX_STEPS: usize = 60_000;

/// The text on a command's standard input. `None` is whatever the caller supplies.
pub(crate) type Input<'a> = Option<&'a str>;

pub(crate) struct Walk<'a> {
    pub host_env: &'a HostEnv,
    pub tools: &'a Catalog,
    pub scope: Scope,
    pub effects: Vec<Effect>,
    /// What earlier parts of the command have put on the disk.
    pub made: BTreeMap<String, Made>,
    /// Folders whose every entry a wildcard has named.
    pub swept: BTreeSet<String>,
    /// The functions being run, each with the count of forks at its start.
    pub calling: Vec<(String, usize)>,
    pub forks: usize,
    pub depth: usize,
    pub loading_settings: bool,
    pub has_loaded_secrets: bool,
    /// Once code from a file has been met, the command is known to get the runs' cache as its `XDG_CACHE_HOME`.
    pub has_run_cache: bool,
    /// The branch that an earlier part of the command switched to.
    pub branch: Option<String>,
    pub program: String,
    pub caller: Option<Arc<Caller>>,
    part: String,
    steps: usize,
}

impl<'a> Walk<'a> {
    pub(crate) fn new(host_env: &'a HostEnv, tools: &'a Catalog, folder: &str, command: &str) -> Self {
        Self {
            host_env,
            tools,
            scope: Scope::in_folder(ExecutionHost::Local, folder),
            effects: Vec::new(),
            made: BTreeMap::new(),
            swept: BTreeSet::new(),
            calling: Vec::new(),
            forks: 0,
            depth: 0,
            loading_settings: false,
            has_loaded_secrets: false,
            has_run_cache: false,
            branch: None,
            program: String::new(),
            caller: None,
            part: excerpt(command, 200),
            steps: 0,
        }
    }

    pub(crate) fn finish(mut self) -> Vec<Effect> {
        if self.steps > MAX_STEPS {
            self.unreadable(&format!("takes more than the limit of {MAX_STEPS} steps to follow"));
        }
        self.find_emptied_folders();
        // A policy can allow one command and not another, so the same effect counts once for each cause.
        let (mut seen, keys) = (HashSet::new(), RandomState::new());
        self.effects.retain(|effect| {
            let mut cause = keys.build_hasher();
            if !effect.kind.is_routine() || effect.kind == EffectKind::Invoke {
                effect.callers().for_each(|words| words.hash(&mut cause));
            }
            seen.insert((
                effect.kind,
                effect.target.clone(),
                effect.place,
                effect.catastrophe,
                effect.carries_text,
                cause.finish(),
            ))
        });
        self.effects
    }

    /// Says whether the budget still allows the work.
    pub(crate) fn spend(&mut self, steps: usize) -> bool {
        self.steps = self.steps.saturating_add(steps);
        self.steps <= MAX_STEPS
    }

    /// Follows code that the caller did not write. If it is too long to follow, that is not held against the command.
    pub(crate) fn on_allowance(&mut self, follow: impl FnOnce(&mut Self) -> String) -> String {
        let reserved = MAX_STEPS.saturating_sub(self.steps) / 2;
        self.steps += reserved;
        let output = follow(self);
        if self.steps > MAX_STEPS && reserved > 0 {
            self.unreadable("is too long to follow");
            self.steps = MAX_STEPS;
        }
        self.steps -= reserved;
        output
    }

    pub(crate) fn spend_bytes(&mut self, bytes: usize) -> bool {
        self.spend(bytes / 256)
    }

    pub(crate) fn emit(&mut self, kind: EffectKind, target: impl AsRef<str>, place: Place) -> &mut Effect {
        let effect = Effect::new(kind, shown(target.as_ref()), place);
        self.effects.push_mut(Effect {
            part: shown(&self.part),
            program: self.program.clone(),
            caller: self.caller.clone(),
            ..effect
        })
    }

    pub(crate) fn catastrophe(&mut self, kind: EffectKind, target: &str, place: Place, catastrophe: Catastrophe) {
        self.emit(kind, target, place).catastrophe = Some(catastrophe);
    }

    pub(crate) fn unreadable(&mut self, why: &str) {
        self.emit(EffectKind::Unparsed, "", Place::Nowhere).detail = Some(why.to_owned());
    }

    /// Code that exists only at run time.
    pub(crate) fn unseen_code(&mut self, source: &str) {
        let kind = if source.contains(DOWNLOADED) { EffectKind::RunDownload } else { EffectKind::RunHidden };
        self.emit(kind, "", Place::Unknown);
    }

    /// Gives the harmful effects that `find` emits an explanation, unless they have one.
    pub(crate) fn explaining<T>(&mut self, detail: &str, instead: &str, find: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.effects.len();
        let result = find(self);
        let text = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        for effect in self.effects.iter_mut().skip(start).filter(|effect| is_explained(effect.kind)) {
            effect.detail = effect.detail.take().or_else(|| text(detail));
            effect.instead = effect.instead.take().or_else(|| text(instead));
        }
        result
    }

    /// Names `part` as the cause of the effects that `find` emits.
    pub(crate) fn blaming<T>(&mut self, part: &str, find: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.part, part.to_owned());
        let result = find(self);
        self.part = outer;
        result
    }

    pub(crate) fn within<T>(&mut self, scope: Scope, run: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.scope, scope);
        let result = run(self);
        self.scope = outer;
        result
    }

    pub(crate) fn deeper(&mut self, run: impl FnOnce(&mut Self) -> String) -> String {
        if self.depth > MAX_NESTING {
            self.unreadable(&format!("nests deeper than the limit of {MAX_NESTING} levels"));
            return UNKNOWN.to_owned();
        }
        self.depth += 1;
        let output = run(self);
        self.depth -= 1;
        output
    }

    pub(crate) fn home(&self) -> String {
        if self.scope.is_local() { self.host_env.home.to_string_lossy().into_owned() } else { "/home/~".to_owned() }
    }
}

fn is_explained(kind: EffectKind) -> bool {
    use EffectKind::{Administer, Edit, Fetch, ReadSecret};
    kind.destroys_files() || (kind.is_outward() && kind != Fetch) || matches!(kind, Edit | Administer | ReadSecret)
}
