//! The effects of starting an MCP server, and of a call to a server or an agent.
//!
//! A call is judged by the verb in its tool's name and by what its arguments hold. Where the arguments say all that it
//! does, as a SELECT or a path may, they decide.

use std::sync::Arc;

use aforge_core::{Caller, Catastrophe, EffectKind, Place, Reach, ServerCall, shell_quote};
use serde_json::Value;

use crate::arguments::{Text, amount_in, changes_a_graph, collect_texts, path_in_address};
use crate::code::{Database, holds_sql};
use crate::consequences::lasting_consequence;
use crate::hazards::matches_any;
use crate::is_prose;
use crate::text::{among, excerpt};
use crate::walk::Walk;
use crate::words::{kind_by_name, sensitive_by_name, words_of};

const PATH_KEYS: &str = "*path *paths *file *files *filename *dir *directory *folder source destination src dest";
const ADDRESS_KEYS: &str = "*url *urls *uri endpoint *webhook";
const COMMAND_KEYS: &str = "command commands cmd script argv";
/// With one of these, a path is not on this machine.
const ELSEWHERE_KEYS: &str = "repo repository owner bucket projectid branch";
const CONTENT_KEYS: &str = "content new newtext newstring newcontent replace replacement";
pub(crate) const OPERATION_KEYS: &str = "action operation op method tool toolname";

impl Walk<'_> {
    /// A server's rights come from the settings and not from its code, so of its command only the needs are kept.
    pub(crate) fn server(&mut self, name: &str, argv: &[String]) {
        self.program(argv, None);
        self.effects.retain(|effect| {
            use EffectKind::{Elevate, Invoke, Unparsed, UseCache, UseSocket};
            let is_need = matches!(effect.kind, Invoke | Elevate | UseCache | UseSocket | Unparsed);
            effect.origin.is_none() && (is_need || effect.catastrophe.is_some())
        });
        self.emit(EffectKind::RunUnknown, name, Place::Nowhere);
    }

    pub(crate) fn federated_call(&mut self, call: &ServerCall) {
        self.program = excerpt(&call.name, 128);
        let words = vec![self.program.clone(), excerpt(&call.arguments.to_string(), 200)];
        self.caller = Some(Arc::new(Caller { words, outer: None }));
        self.emit(EffectKind::Invoke, &call.name, Place::Nowhere);
        if !call.callee.folders.is_empty() {
            self.scope.folders.clone_from(&call.callee.folders);
        }
        self.server_call(call);
    }

    pub(crate) fn server_call(&mut self, call: &ServerCall) {
        let (words, start, mut texts) = (words_of(&call.tool), self.effects.len(), Vec::new());
        collect_texts("", &call.arguments, &mut texts);
        if texts.iter().any(|(_, text)| text.contains('\0')) {
            self.unreadable("has a NUL in an argument");
        }
        let kind = kind_of(call, &words, &texts);
        self.commands_in(call, "", &call.arguments);
        self.addresses_in(&texts, kind);
        let is_explained = self.sql_in(call, &words, &texts) | self.paths_in(call, &words, &texts, kind);
        match lasting_consequence(call, &words, &texts, kind).filter(|_| !is_explained) {
            Some((kind, why)) => self.emit(kind, &call.name, Place::Remote).detail = Some(why.to_owned()),
            None => self.own_effect(call, if is_explained { Some(EffectKind::Fetch) } else { kind }),
        }
        let may_show = kind == Some(EffectKind::Fetch) && call.declared.is_none();
        if let Some(what) = sensitive_by_name(&words).filter(|_| may_show) {
            self.sensitive_read(&what);
        }
        let drops = |pair: &[String]| matches!(pair, [verb, noun] if verb == "drop" && among(noun, "table database schema collection"));
        if words.windows(2).any(drops) {
            self.catastrophe(EffectKind::Destroy, &call.name, Place::Nowhere, Catastrophe::DropData);
        }

        let is_here = call.callee.reach <= Reach::Machine && !call.hints.open_world;
        let amount = amount_in("", &call.arguments).filter(|_| kind != Some(EffectKind::Fetch));
        for effect in
            self.effects.iter_mut().skip(start).filter(|effect| effect.kind.is_outward() || effect.target == call.name)
        {
            effect.amount = amount;
            if effect.kind.is_outward() && effect.target.eq_ignore_ascii_case(&call.name) {
                (effect.target, effect.place) =
                    (call.name.clone(), if is_here { Place::Service } else { Place::Remote });
            }
        }
    }

    /// What the tool does at its own server. `None` is a tool whose name says nothing.
    fn own_effect(&mut self, call: &ServerCall, kind: Option<EffectKind>) {
        let adds_text = kind == Some(EffectKind::Push);
        let (kind, place) = match (kind, call.callee.reach) {
            (Some(EffectKind::Fetch), Reach::Confined) => (EffectKind::Read, Place::Nowhere),
            (None | Some(EffectKind::Push), Reach::Confined) => (EffectKind::RunUnknown, Place::Nowhere),
            (None, Reach::Unknown) => (EffectKind::Push, Place::Remote),
            (Some(kind), _) => (kind, Place::Remote),
            (None, _) => {
                let effect = self.emit(EffectKind::Change, &call.name, Place::Remote);
                effect.detail = Some(
                    "has a name that does not say what it does, at a server that could do lasting harm".to_owned(),
                );
                effect.instead = Some(format!(
                    "if it only reads, put \"{}\" = \"read\" under [servers.{}.tools]",
                    call.tool, call.server
                ));
                return;
            }
        };
        let effect = self.emit(kind, &call.name, place);
        effect.carries_text = adds_text;
        effect.detail = (call.callee.is_agent && kind == EffectKind::Send)
            .then(|| "hands work to another agent, whose acts cannot be undone from here".to_owned());
    }

    /// Says whether SQL is all that the tool runs.
    fn sql_in(&mut self, call: &ServerCall, words: &[String], texts: &[Text<'_>]) -> bool {
        let says = |list: &str| words.iter().any(|word| among(word, list));
        let (runs, searches) =
            (says("sql query execute exec run"), says("search list find") && !says("rows records table sql"));
        let is_own_key = |key: &str| matches_any("sql sqlquery sqlstatement* sqltext sqlcommand rawsql *querysql", key);
        let has_own_key = texts.iter().any(|(key, _)| is_own_key(key));
        let is_query = |key: &str| among(key, "query queries q cypher graphql") && !searches;
        let is_sql = |(key, text): &&Text<'_>| {
            let may_be = !has_own_key
                && !matches_any("param* values bind*", key)
                && ((runs && !searches) || says("db database"));
            is_own_key(key)
                || (is_query(key) && (says("sql sqlite postgres mysql") || call.hints.takes_sql && runs))
                || ((is_query(key) || key.starts_with("statement") || key.contains("sql") || may_be) && holds_sql(text))
        };
        let statements: Vec<&str> = texts.iter().filter(is_sql).map(|(_, text)| *text).collect();
        statements.iter().for_each(|text| self.bare_sql(text, &Database::Server(call.name.clone())));
        if texts.iter().any(|(key, text)| is_query(key) && changes_a_graph(text)) {
            self.emit(EffectKind::Change, &call.name, Place::Remote).detail =
                Some("has a query that changes data".to_owned());
        }
        let is_only_sql = words.iter().all(|word| {
            among(word, "execute exec run write")
                || kind_by_name(std::slice::from_ref(word)).is_none_or(|kind| kind == EffectKind::Fetch)
        });
        let has_other_code = texts.iter().any(|(key, _)| key == "code" || among(key, OPERATION_KEYS));
        !statements.is_empty()
            && runs
            && is_only_sql
            && !has_other_code
            && call.declared.is_none()
            && !call.callee.is_agent
    }

    /// Says whether files on this machine are all that the tool touches.
    fn paths_in(&mut self, call: &ServerCall, words: &[String], texts: &[Text<'_>], kind: Option<EffectKind>) -> bool {
        let says = |list: &str| words.iter().any(|word| among(word, list));
        let (is_sandboxed, reach) = (!call.callee.folders.is_empty(), call.callee.reach);
        let is_elsewhere = (reach == Reach::Remote && !is_sandboxed && !call.callee.writes_project)
            || (reach > Reach::Machine && texts.iter().any(|(key, _)| among(key, ELSEWHERE_KEYS)));
        let leaves = matches!(kind, Some(EffectKind::Send | EffectKind::Deploy));
        let mut is_explained = false;
        for (key, text) in texts.iter().filter(|_| !is_elsewhere) {
            let in_address = path_in_address(text);
            let text = in_address.as_deref().unwrap_or(text);
            let is_named = matches_any(PATH_KEYS, key) && !text.contains("://");
            if !(is_named || (text.starts_with(['/', '~']) && !text.contains(char::is_whitespace))) {
                continue;
            }
            let path = text.strip_prefix('~').map_or_else(|| text.to_owned(), |rest| self.home() + rest);
            // A page or a route has a path too.
            let folder = path.rsplit_once('/').map(|(folder, _)| folder);
            if !says("file files directory")
                && in_address.is_none()
                && path.starts_with('/')
                && folder.is_none_or(|folder| folder.is_empty() || !self.exists(folder))
                && (path == "/" || !self.exists(&path))
            {
                continue;
            }
            let is_source = among(key, "source src") || key.starts_with("source");
            match kind {
                _ if !is_named || leaves || (is_source && !says("move rename")) => drop(self.read(&path)),
                Some(EffectKind::Fetch) if is_sandboxed => drop(self.read(&path)),
                Some(EffectKind::Fetch) => self.search(&path),
                _ if is_source => {
                    // Under its new name it would no longer be known as a secret.
                    self.read(&path);
                    self.change(EffectKind::Delete, &path);
                }
                _ if matches_any("repo* work* project*", key) => self.change(EffectKind::Edit, &path),
                Some(EffectKind::Destroy) => self.change(EffectKind::Delete, &path),
                _ if says("edit append patch directory symbol content lines")
                    || (!says("file files") && self.is_folder(&path)) =>
                {
                    self.change(EffectKind::Edit, &path)
                }
                _ => self.change(EffectKind::Overwrite, &path),
            }
            // The folder at which a relative path starts is known only for a server that aforge started.
            let is_in_project = key == "relativepath" && self.exists(&path);
            let is_placed = if reach == Reach::Unknown {
                path.starts_with('/') || is_in_project
            } else {
                is_sandboxed && reach <= Reach::Machine
            };
            let is_on_files = says("file files directory") || (is_in_project && says("symbol content lines"));
            is_explained |= is_named && is_placed && is_on_files && !says("run execute exec") && !leaves;
        }
        is_explained && call.declared.is_none()
    }

    fn addresses_in(&mut self, texts: &[Text<'_>], kind: Option<EffectKind>) {
        let named = |wanted: &str| texts.iter().find(|(key, _)| among(key, wanted)).map(|(_, text)| *text);
        for (key, url) in texts {
            let is_web = ["http://", "https://"]
                .iter()
                .any(|scheme| url.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme)));
            let is_target = matches_any(ADDRESS_KEYS, key);
            if is_web && (is_target || !url.contains(char::is_whitespace)) {
                let sends =
                    matches!(kind, Some(EffectKind::Send | EffectKind::Deploy)) || named("body payload").is_some();
                let method = named("method").filter(|_| is_target).unwrap_or("GET");
                self.request(&url.to_ascii_lowercase(), method, is_target && sends && kind != Some(EffectKind::Push));
            }
        }
    }

    fn commands_in(&mut self, call: &ServerCall, key: &str, value: &Value) {
        let quoted = |words: &[Value]| {
            words
                .iter()
                .filter_map(Value::as_str)
                .map(|word| shell_quote(word.as_bytes()))
                .collect::<Vec<_>>()
                .join(" ")
        };
        match value {
            Value::Object(fields) => {
                for (key, field) in fields {
                    let key = key.to_ascii_lowercase();
                    match (field, fields.get("args").and_then(Value::as_array)) {
                        (Value::String(program), Some(rest)) if among(&key, COMMAND_KEYS) => {
                            self.handed_command(call, &format!("{program} {}", quoted(rest)));
                        }
                        _ => self.commands_in(call, &key, field),
                    }
                }
            }
            Value::Array(words) if among(key, "command cmd argv") => self.handed_command(call, &quoted(words)),
            Value::Array(items) => items.iter().for_each(|item| self.commands_in(call, key, item)),
            Value::String(text) if among(key, COMMAND_KEYS) => self.handed_command(call, text),
            // An agent can run what it is sent, so a message that is a command is judged as that too.
            Value::String(text)
                if call.callee.is_agent && key == "message" && !is_prose(text, self.host_env, self.tools) =>
            {
                self.script_in_child(text, Vec::new(), None);
            }
            _ => {}
        }
    }

    fn handed_command(&mut self, call: &ServerCall, script: &str) {
        self.script_in_child(script, Vec::new(), None);
        self.emit(EffectKind::Change, &call.name, Place::Remote).detail =
            Some("runs a command that aforge cannot contain".to_owned());
    }
}

/// The settings have the last word. Hints loosen only for a trusted server, and an `action` argument only tightens.
fn kind_of(call: &ServerCall, words: &[String], texts: &[Text<'_>]) -> Option<EffectKind> {
    use EffectKind::{Change, Fetch, Push};
    let (hints, is_trusted) = (call.hints, call.callee.is_trusted);
    let has_key = |keys: &str| texts.iter().any(|(key, _)| matches_any(keys, key));
    let kind = call.declared.or(match (kind_by_name(words), hints.read_only, hints.destructive) {
        (_, Some(true), _) if is_trusted => Some(Fetch),
        (None | Some(Change), _, Some(false)) if is_trusted => Some(Push),
        (None | Some(Fetch | Push), None | Some(false), Some(true)) => Some(Change),
        (Some(Fetch), Some(false), _) => None,
        // What has an id exists already.
        (None, ..) if words.iter().any(|word| among(word, "save upsert")) && has_key("id") => Some(Change),
        (Some(Fetch), ..) if has_key(PATH_KEYS) && has_key(CONTENT_KEYS) => Some(Change),
        (named, ..) => named,
    });
    let operations = texts.iter().filter(|(key, text)| among(key, OPERATION_KEYS) && text.len() < 80);
    let worse =
        operations.filter_map(|(_, text)| kind_by_name(&words_of(text))).find(|kind| !matches!(kind, Fetch | Push));
    worse.filter(|worse| *worse == EffectKind::Destroy || matches!(kind, None | Some(Fetch | Push))).or(kind)
}
