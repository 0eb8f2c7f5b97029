//! What a shell remembers between commands, and how two possible futures are merged.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::syntax::Command;
use crate::text::{DOWNLOADED, UNKNOWN};

/// Past this many possible working folders, the folder counts as unknown.
const MAX_FOLDERS: usize = 4;

/// The machine that a command runs on.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) enum ExecutionHost {
    #[default]
    Local,
    /// Another host, or a container that outlives the command.
    Remote(Rc<str>),
    /// A new container. Only its mounts, as pairs of an inner and a local path, outlast it.
    Container(Rc<[(String, String)]>),
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Scope {
    pub realm: ExecutionHost,
    /// Every folder that the shell may be in.
    pub folders: Vec<String>,
    /// Where the shell still is if the last `cd` failed.
    pub folders_if_failed: Vec<String>,
    pub folder_stack: Rc<Vec<Vec<String>>>,
    /// A scalar is a list of one, and an unset variable an empty list. What is absent here is inherited.
    pub variables: Rc<BTreeMap<String, Variable>>,
    pub functions: Rc<BTreeMap<String, Rc<Command>>>,
    /// `$0` and onward.
    pub positional: Rc<Vec<String>>,
    /// Something unseen was sourced, so a variable that looks unset may be set.
    pub has_unseen_variables: bool,
    pub exits_on_error: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Variable {
    pub values: Rc<[String]>,
    pub exported: bool,
}

impl Scope {
    pub(crate) fn in_folder(realm: ExecutionHost, folder: &str) -> Self {
        Self {
            realm,
            folders: vec![folder.to_owned()],
            positional: Rc::new(vec!["bash".to_owned()]),
            ..Self::default()
        }
    }

    pub(crate) fn is_local(&self) -> bool {
        self.realm == ExecutionHost::Local
    }

    pub(crate) fn folder(&self) -> &str {
        match self.folders.as_slice() {
            [only] => only,
            _ => UNKNOWN,
        }
    }

    pub(crate) fn add_folders(&mut self, folders: Vec<String>) {
        for folder in folders {
            if !self.folders.contains(&folder) {
                self.folders.push(folder);
            }
        }
        if self.folders.len() > MAX_FOLDERS {
            self.folders = vec![UNKNOWN.to_owned()];
        }
    }

    /// Becomes a scope that is true of both `self` and `other`, and says whether they differed.
    pub(crate) fn merge(&mut self, other: Self) -> bool {
        let mut differed = self.folders != other.folders;
        self.add_folders(other.folders);
        self.has_unseen_variables |= other.has_unseen_variables;
        if !Rc::ptr_eq(&self.functions, &other.functions) {
            Rc::make_mut(&mut self.functions).extend(Rc::unwrap_or_clone(other.functions));
        }
        if self.positional != other.positional {
            self.positional = Rc::new(vec![UNKNOWN.to_owned(); self.positional.len().max(other.positional.len())]);
        }
        if Rc::ptr_eq(&self.variables, &other.variables) {
            return differed;
        }
        let mine = Rc::clone(&self.variables);
        for name in mine.keys().chain(other.variables.keys()) {
            let versions = [mine.get(name), other.variables.get(name)];
            if versions.first() != versions.last() {
                differed = true;
                let versions = || versions.iter().flatten();
                let downloaded =
                    versions().any(|version| version.values.iter().any(|value| value.contains(DOWNLOADED)));
                let values = Rc::from([if downloaded { DOWNLOADED } else { UNKNOWN }.to_owned()]);
                let merged = Variable { values, exported: versions().any(|version| version.exported) };
                Rc::make_mut(&mut self.variables).insert(name.clone(), merged);
            }
        }
        differed
    }

    /// What a new shell started from this one begins with.
    pub(crate) fn for_child(&self, positional: Vec<String>) -> Self {
        let exported = self.variables.iter().filter(|(_, variable)| variable.exported);
        Self {
            variables: Rc::new(exported.map(|(name, variable)| (name.clone(), variable.clone())).collect()),
            positional: Rc::new(positional),
            folders_if_failed: Vec::new(),
            exits_on_error: false,
            ..self.clone()
        }
    }
}
