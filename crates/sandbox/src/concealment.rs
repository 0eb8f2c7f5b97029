//! Adds to a layout what is kept from a command besides credentials: the home's private files, other projects'
//! secrets, and the files that a rule forbids it to read.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use aforge_core::{Rights, Tier};
use aforge_inspect::HostEnv;

use crate::layout::{is_revealed, is_under_any};
use crate::{Layout, OLDEST_LANDLOCK_THAT_MOVES, landlock_version};

/// What the engine has found out about one run's surroundings.
#[derive(Default)]
pub struct Concealment {
    /// These are other projects' secret files.
    pub others_secrets: Vec<PathBuf>,
    /// A rule forbids reading these files and folders.
    pub forbidden: Vec<PathBuf>,
    /// The command names these, and has been allowed to read them.
    pub named: Vec<PathBuf>,
    pub substitutes: Vec<Substitute>,
}

/// A file of settings, and a copy that has stand-ins for its tokens.
pub struct Substitute {
    pub file: PathBuf,
    pub copy: PathBuf,
    /// This variable tells the tool of the copy, where that cannot be mounted.
    pub redirect: Option<(OsString, OsString)>,
    /// Whether the command names the tool.
    pub is_for_named_tool: bool,
}

impl Layout {
    /// Conceals what `rights` do not reveal. Returns the variables that the command then needs.
    pub fn conceal(
        &mut self,
        concealment: Concealment,
        rights: &Rights,
        host_env: &HostEnv,
        tier: Tier,
    ) -> Vec<(OsString, OsString)> {
        let Concealment { others_secrets, forbidden, named, substitutes } = concealment;
        let view = host_env.home_view();
        let project = host_env.project.iter().flat_map(|project| project.folders()).map(Path::to_owned);
        let granted = rights.reveal.iter().chain(&rights.sockets).chain(&self.writable).chain(&host_env.scratch);
        let mut readable: Vec<PathBuf> = project.chain(granted.cloned()).chain(named).collect();
        readable.extend(view.readable.iter().cloned());

        // An understood command that replaces a file writes a new one beside it, and must be able to read that back.
        let replaced_in: Vec<&Path> =
            rights.replace.iter().filter(|_| rights.transparent).filter_map(|path| nearest_above(path)).collect();
        let is_open =
            |path: &PathBuf| readable.contains(path) || is_revealed(path, rights) || is_under_any(path, &replaced_in);
        let is_writable =
            |path: &PathBuf| self.writable.iter().any(|it| path.starts_with(it) && !host_env.scratch.contains(it));
        self.private =
            view.private.iter().chain(&others_secrets).filter(|it| !is_open(it) && !is_writable(it)).cloned().collect();
        self.private.retain(|path| !is_under_any(path, &self.hidden) && !is_under_any(path, &host_env.readable));
        readable.retain(|path| is_under_any(path, &self.private) && !is_under_any(path, &self.hidden) && path.exists());
        self.readable = readable;
        self.forbidden = forbidden;
        let is_among_keys =
            |file: &&PathBuf| is_under_any(file, &self.hidden) && file.starts_with(host_env.home.join(".ssh"));
        self.revealed.extend(view.signers.iter().filter(is_among_keys).cloned());

        let mut variables = Vec::new();
        for Substitute { file, copy, redirect, is_for_named_tool } in substitutes {
            if is_revealed(&file, rights)
                || is_under_any(&file, &self.writable) && !is_under_any(&file, &host_env.scratch)
            {
                continue;
            }
            if tier == Tier::Bubblewrap {
                self.hidden.retain(|hidden| *hidden != file);
                self.readable.push(file.clone());
                self.private.retain(|private| *private != file);
                self.substitutes.push((file, copy));
            } else {
                self.readable.retain(|readable| *readable != file);
                self.hidden.push(file.clone());
                self.revealed.push(copy.clone());
                // The supervisor must then see every file that is opened, so this is done only where it may matter.
                if redirect.is_none() && (is_for_named_tool || !rights.transparent || rights.network.uses_proxy()) {
                    self.substitutes.push((file, copy));
                }
                variables.extend(redirect);
            }
        }

        // Landlock would also keep back whatever is made beside a private path, which matters in a writable folder.
        let is_in_scratch = |path: &PathBuf| is_under_any(path, &host_env.scratch);
        if tier == Tier::Bubblewrap
            && (landlock_version() < OLDEST_LANDLOCK_THAT_MOVES || self.private.iter().any(is_in_scratch))
        {
            self.hidden.append(&mut self.private);
            let readable = std::mem::take(&mut self.readable);
            self.revealed
                .extend(readable.into_iter().filter(|path| !is_under_any(path, &self.writable) || is_in_scratch(path)));
        }
        variables
    }

    /// Says whether the command is kept from reading `path`.
    pub fn conceals(&self, path: &Path) -> bool {
        let is_private = is_under_any(path, &self.private) && !is_under_any(path, &self.readable);
        let is_hidden = is_under_any(path, &self.hidden) && !is_under_any(path, &self.revealed);
        is_private || is_hidden || is_under_any(path, &self.forbidden)
    }
}

fn nearest_above(path: &Path) -> Option<&Path> {
    path.ancestors().skip(1).find(|folder| folder.exists())
}
