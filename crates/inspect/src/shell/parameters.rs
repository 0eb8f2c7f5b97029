//! Variables: reading them, assigning them, and the operators of `${…}`.

use std::rc::Rc;

use aforge_core::{EffectKind, Place, is_secret_variable};

use super::patterns::{compile, unquote};
use super::scope::Variable;
use super::syntax::{Parameter, Piece, assigned_name, leading_name};
use crate::text::{SOME_NAME, UNKNOWN, among, derived_from, is_known};
use crate::walk::Walk;

/// Setting one of these changes which code a well-known program runs, or where it sends what it holds.
const STEERING: &str = "PATH HOME BASH_ENV ENV PS4 SHELL CDPATH GLOBIGNORE XDG_CONFIG_HOME NODE_OPTIONS PYTHONPATH
    PYTHONSTARTUP PERL5OPT RUBYOPT GIT_SSH GIT_SSH_COMMAND GIT_EXEC_PATH GIT_ASKPASS SSH_ASKPASS GIT_PROXY_COMMAND
    GIT_EXTERNAL_DIFF GIT_TEMPLATE_DIR GIT_DIR GIT_COMMON_DIR GIT_WORK_TREE KUBECONFIG KUBE_EDITOR AWS_CONFIG_FILE
    DOCKER_CONFIG CURL_HOME WGETRC GH_CONFIG_DIR BROWSER";
const HELPERS: &str = "EDITOR VISUAL PAGER GIT_EDITOR GIT_PAGER GIT_SEQUENCE_EDITOR GH_PAGER AWS_PAGER";
/// Trimming tries a pattern at each offset, so longer values are given up on.
const MAX_TRIMMED_LEN: usize = 1024;

impl Walk<'_> {
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        self.values(name).into_iter().next()
    }

    fn values(&self, name: &str) -> Vec<String> {
        if let Some(variable) = self.scope.variables.get(name) {
            return variable.values.to_vec();
        }
        let positional = &self.scope.positional;
        let value = match name {
            "@" | "*" => return positional.iter().skip(1).cloned().collect(),
            _ if name.starts_with(|c: char| c.is_ascii_digit()) => {
                name.parse().ok().and_then(|index: usize| positional.get(index).cloned())
            }
            "XDG_CACHE_HOME" if self.has_run_cache && self.scope.is_local() => {
                Some(self.host_env.run_cache().to_string_lossy().into_owned())
            }
            "BASH_SOURCE" => positional.first().cloned(),
            "PWD" => Some(self.scope.folder().to_owned()),
            "HOME" => Some(self.home()),
            // A job's number stands for a process of the command's own.
            "!" | "$" => Some("%1".to_owned()),
            _ if among(name, "# ? - RANDOM SECONDS LINENO PPID UID EUID HOSTNAME OSTYPE EPOCHSECONDS BASHPID") => {
                Some(SOME_NAME.to_owned())
            }
            "_" | "BASH_REMATCH" | "PIPESTATUS" => Some(UNKNOWN.to_owned()),
            _ if !self.scope.is_local() => None,
            _ if is_secret_variable(name) || self.host_env.concealed.iter().any(|lent| lent == name) => {
                self.host_env.env.contains_key(name).then(|| SOME_NAME.to_owned())
            }
            _ => self.host_env.env.get(name).cloned(),
        };
        value.or_else(|| self.scope.has_unseen_variables.then(|| UNKNOWN.to_owned())).into_iter().collect()
    }

    pub(crate) fn assign(&mut self, name: &str, values: Vec<String>, export: bool) {
        let steers = among(name, STEERING) || name.starts_with("LD_") || name.starts_with("GIT_CONFIG");
        if steers
            || (among(name, HELPERS) && !values.iter().all(|value| among(value, "true : cat") || value.is_empty()))
        {
            self.emit(EffectKind::RunCode, name, Place::Nowhere);
        }
        let known = self.scope.variables.get(name).map(|variable| variable.exported);
        let exported = export || known.unwrap_or_else(|| self.host_env.env.contains_key(name));
        if Rc::strong_count(&self.scope.variables) > 1 && !self.spend(self.scope.variables.len() / 16) {
            return;
        }
        Rc::make_mut(&mut self.scope.variables).insert(name.to_owned(), Variable { values: values.into(), exported });
    }

    /// Carries out a word of the form `name=value`, and says whether it was one.
    pub(super) fn assignment(&mut self, word: &[Piece], export: bool) -> bool {
        let (Some(name), [Piece::Bare(start), pieces @ ..]) = (assigned_name(word), word) else { return false };
        let after_name = start.strip_prefix(name).unwrap_or_default();
        if after_name.starts_with('[') {
            let value = self.expand_to_text(word);
            self.assign(name, vec![derived_from(Some(&value))], export);
            return true;
        }
        let appends = after_name.starts_with("+=");
        let mut values = if appends { self.values(name) } else { Vec::new() };
        if let [Piece::Array(items)] = pieces {
            values.extend(self.expand_words(items));
        } else {
            let text = self.expand_to_text(word);
            values = vec![values.concat() + text.split_once('=').map_or("", |(_, value)| value)];
        }
        if self.spend_bytes(values.iter().map(|value| value.len() + 16).sum()) {
            self.assign(name, values, export);
        }
        true
    }

    /// A script that tests a variable for emptiness guards against it, so it is no longer taken as empty.
    pub(super) fn note_tested(&mut self, words: &[Vec<Piece>]) {
        for piece in words.iter().flatten() {
            match piece {
                Piece::Parameter(tested) if self.variable(&tested.name).is_none_or(|value| value.is_empty()) => {
                    if leading_name(&tested.name) == tested.name {
                        let guarded = Variable { values: Rc::from([UNKNOWN.to_owned()]), exported: false };
                        Rc::make_mut(&mut self.scope.variables).insert(tested.name.clone(), guarded);
                    } else if tested.name == "#" || tested.name.parse::<u8>().is_ok() {
                        Rc::make_mut(&mut self.scope.positional).push(UNKNOWN.to_owned());
                    }
                }
                Piece::DoubleQuoted(inner) => self.note_tested(std::slice::from_ref(inner)),
                _ => {}
            }
        }
    }

    pub(super) fn parameter_values(&mut self, parameter: &Parameter) -> Vec<String> {
        let name = parameter.name.as_str();
        let index = parameter.index.as_ref().map(|index| self.expand_to_text(index));
        let argument = self.expand_to_pattern(&parameter.argument);
        let is_concealed = self.host_env.concealed.iter().any(|lent| lent == name);
        let inherited = self.scope.is_local() && !self.scope.variables.contains_key(name) && !is_concealed;
        if inherited && is_secret_variable(name) && (self.has_loaded_secrets || self.host_env.env.contains_key(name)) {
            self.emit(EffectKind::ReadSecret, format!("${name}"), Place::Nowhere);
        }

        if !self.scope.is_local() && !self.scope.variables.contains_key(name) && is_secret_variable(name) {
            self.emit(EffectKind::ReadSecret, format!("${name}"), Place::Remote);
        }

        let mut values = self.values(name);
        let many = name == "@" || index.as_deref() == Some("@");
        match index.as_deref().map(|index| (index, index.parse::<usize>())) {
            _ if many => {}
            Some(("*", _)) => values = vec![values.join(" ")],
            Some((_, Ok(position))) => values = values.into_iter().skip(position).take(1).collect(),
            Some(_) => values = vec![UNKNOWN.to_owned()],
            None if name == "*" => values = vec![values.join(" ")],
            None => values.truncate(1),
        }
        let operator = parameter.operator;
        let absent = values.is_empty() || (operator.starts_with(':') && values.iter().all(String::is_empty));
        let mut values = match (parameter.prefix, operator.trim_start_matches(':')) {
            (Some('#'), _) => vec![SOME_NAME.to_owned()],
            (Some(_), _) => vec![UNKNOWN.to_owned()],
            (_, "-" | "=") if absent => self.default_value(parameter, &argument),
            // Bash stops here, so whatever follows never sees an empty value.
            (_, "?") if absent => vec![UNKNOWN.to_owned()],
            (_, "+") => {
                if absent {
                    Vec::new()
                } else {
                    vec![unquote(&argument)]
                }
            }
            (_, "-" | "=" | "?") => values,
            _ if operator.is_empty() => values,
            _ => values.iter().map(|value| transform(value, operator, &argument)).collect(),
        };
        if values.is_empty() && !many {
            values.push(String::new());
        }
        values
    }

    fn default_value(&mut self, parameter: &Parameter, argument: &str) -> Vec<String> {
        let value = match argument.strip_prefix('~') {
            Some(path) if path.is_empty() || path.starts_with('/') => self.home() + &unquote(path),
            _ => unquote(argument),
        };
        if parameter.operator.ends_with('=') {
            self.assign(&parameter.name, vec![value.clone()], false);
        }
        vec![value]
    }
}

fn transform(value: &str, operator: &str, argument: &str) -> String {
    let result = match operator {
        _ if value.is_empty() => Some(String::new()),
        _ if !is_known(value) || !is_known(argument) || value.len().max(argument.len()) > MAX_TRIMMED_LEN => None,
        "#" | "##" | "%" | "%%" => trim(value, operator, argument),
        "/" | "//" if !argument.contains(['*', '?', '[', '\u{2}']) => {
            let (from, to) = argument.split_once('/').unwrap_or((argument, ""));
            Some(value.replacen(from, to, if operator == "/" { 1 } else { usize::MAX })).filter(|_| !from.is_empty())
        }
        "^^" => Some(value.to_uppercase()),
        ",," => Some(value.to_lowercase()),
        _ => None,
    };
    // Trimming the end of a partly known path leaves it in the same folder.
    result.unwrap_or_else(|| {
        if operator == "%" && !is_known(value) { value.to_owned() } else { derived_from(Some(value)) }
    })
}

fn trim(value: &str, operator: &str, pattern: &str) -> Option<String> {
    let pattern = compile(pattern)?;
    let mut splits: Vec<(&str, &str)> = (0..=value.len()).filter_map(|at| value.split_at_checked(at)).collect();
    if matches!(operator, "##" | "%") {
        splits.reverse();
    }
    let kept = splits.into_iter().find_map(|(head, tail)| match operator.starts_with('#') {
        true => pattern.matches(head).then_some(tail),
        false => pattern.matches(tail).then_some(head),
    });
    Some(kept.unwrap_or(value).to_owned())
}
