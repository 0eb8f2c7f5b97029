//! What reading, writing, deleting or moving a path comes to, given what is really there.

use std::io::Read;
use std::path::{Path, PathBuf};

use aforge_core::{Asks, Catastrophe, Digest, EffectKind, MAX_COMMAND_BYTES, Place};

use crate::shell::ExecutionHost;
use crate::text::{DOWNLOADED, UNKNOWN, is_known, known_prefix};
use crate::walk::{Input, Walk};
use crate::{hazards, host_env};

/// What an earlier part of the same command leaves at a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Made {
    Text(String),
    Folder,
    Link(String),
    CopyOf(String),
    /// The only copy of something that the project held before.
    Moved,
}

impl Walk<'_> {
    /// The absolute paths that `path` may mean. What follows an unknown piece is left as it is.
    pub(crate) fn resolve(&self, path: &str, follow_last: bool) -> Vec<String> {
        if path.is_empty() {
            return Vec::new();
        }
        if path.starts_with(UNKNOWN) {
            return vec![path.to_owned()];
        }
        let follow_last = follow_last || path.ends_with('/') || path.ends_with("/.");
        let joined: Vec<String> = match path.starts_with('/') {
            true => vec![path.to_owned()],
            false => self.scope.folders.iter().map(|folder| format!("{folder}/{path}")).collect(),
        };
        let resolve_one =
            |joined: String| match known_prefix(&joined).rfind('/').and_then(|at| joined.split_at_checked(at + 1)) {
                None => joined,
                Some(_) if is_known(&joined) => self.follow_links(&joined, follow_last),
                Some((_, rest)) if rest.split('/').any(|name| name == "..") => UNKNOWN.to_owned(),
                Some((folder, rest)) => format!("{}/{rest}", self.follow_links(folder, true).trim_end_matches('/')),
            };
        joined.into_iter().map(resolve_one).collect()
    }

    fn follow_links(&self, path: &str, follow_last: bool) -> String {
        // The links under these two describe aforge's own process, not the command's.
        let read_link = |path: &Path| match self.made.get(path.to_string_lossy().as_ref()) {
            _ if !self.scope.is_local() => None,
            Some(Made::Link(target)) => Some(PathBuf::from(target)),
            _ if path == Path::new("/proc/self/root") => Some(PathBuf::from("/")),
            _ if path == Path::new("/proc/self/cwd") => Some(PathBuf::from(self.scope.folder())),
            _ if path.starts_with("/proc")
                || hazards::is_stream(&path.to_string_lossy())
                || path == Path::new("/dev/fd") =>
            {
                None
            }
            _ => std::fs::read_link(path).ok(),
        };
        host_env::resolve(Path::new(path), follow_last, read_link).to_string_lossy().into_owned()
    }

    pub(crate) fn enter(&mut self, folder: &str) {
        let folders = self.resolve(folder, true);
        self.scope.folders.clear();
        self.scope.add_folders(folders);
    }

    pub(crate) fn in_folder<T>(&mut self, folder: Option<&str>, run: impl FnOnce(&mut Self) -> T) -> T {
        self.within(self.scope.clone(), |walk| {
            folder.into_iter().filter(|folder| !folder.is_empty()).for_each(|folder| walk.enter(folder));
            run(walk)
        })
    }

    pub(crate) fn exists(&self, path: &str) -> bool {
        let is_there = |real: &String| self.made.contains_key(real) || Path::new(real).symlink_metadata().is_ok();
        self.scope.is_local() && self.resolve(path, false).iter().any(is_there)
    }

    pub(crate) fn is_folder(&self, path: &str) -> bool {
        let is_folder = |real: &String| self.made.get(real) == Some(&Made::Folder) || Path::new(real).is_dir();
        path.ends_with('/') && !self.scope.is_local() || self.resolve(path, true).iter().any(is_folder)
    }

    pub(crate) fn place(&self, real: &str) -> Place {
        match &self.scope.realm {
            ExecutionHost::Local if real.starts_with(UNKNOWN) => Place::Unknown,
            ExecutionHost::Local if self.has_run_cache && Path::new(real).starts_with(self.host_env.run_cache()) => {
                Place::Scratch
            }
            ExecutionHost::Local => self.host_env.place(Path::new(real)),
            _ if real.starts_with("/tmp/") => Place::Scratch,
            _ => Place::Remote,
        }
    }

    /// Reads a file in order to print it or pass it on, and returns what is known of its text.
    pub(crate) fn read(&mut self, path: &str) -> String {
        let mut text = UNKNOWN.to_owned();
        for real in self.resolve(path, true) {
            match self.made.get(&real).cloned() {
                Some(Made::Text(made)) => text = made,
                Some(Made::CopyOf(original)) => self.read_real(&original, true),
                _ if real == "/dev/zero" || real == "/dev/urandom" => text = format!("{UNKNOWN}{real}"),
                _ if self.connects(&real, EffectKind::Fetch) => text = DOWNLOADED.to_owned(),
                _ => self.read_real(&real, !self.loading_settings),
            }
        }
        text
    }

    /// Reads a file without showing what is in it, as a copy or a checksum does.
    pub(crate) fn look(&mut self, path: &str) {
        self.resolve(path, true).iter().for_each(|real| self.read_real(real, false));
    }

    pub(crate) fn has_read(&self, path: &str) -> bool {
        let recent_reads = || self.effects.iter().rev().take(256).filter(|effect| effect.kind == EffectKind::Read);
        self.resolve(path, true).iter().any(|real| recent_reads().any(|effect| effect.target == *real))
    }

    fn read_real(&mut self, real: &str, shown: bool) {
        if hazards::is_stream(real) || !self.spend(1) {
            return;
        }
        let (path, place) = (Path::new(real), self.place(real));
        if self.scope.is_local() && self.host_env.is_own(path) {
            return self.catastrophe(EffectKind::ReadSecret, real, place, Catastrophe::Tamper);
        }
        if self.scope.is_local() && !self.host_env.is_hidden(path) && self.host_env.is_private(path) && path.exists() {
            let instead = "if it holds no secret, list it under paths.readable in aforge.toml";
            self.emit(EffectKind::ReadSecret, real, place).instead = Some(instead.to_owned());
            return;
        }
        let is_public = real.ends_with(".pub") || real.ends_with("/.ssh/known_hosts") || real.ends_with("/.ssh/config");
        let kind = match self.scope.is_local() {
            true if self.host_env.is_hidden(path) && is_public && !path.is_dir() => EffectKind::UseCredential,
            true if self.host_env.is_hidden(path) => EffectKind::ReadSecret,
            true if shown && (self.host_env.is_project_secret(path) || hazards::is_others_environment(real)) => {
                EffectKind::ReadSecret
            }
            false if shown && !is_public && hazards::is_remote_secret(real) => EffectKind::ReadSecret,
            _ => EffectKind::Read,
        };
        self.emit(kind, real, place);
    }

    /// Bash opens a connection for a path under `/dev/tcp` or `/dev/udp`.
    fn connects(&mut self, real: &str, kind: EffectKind) -> bool {
        let address = real.strip_prefix("/dev/tcp/").or_else(|| real.strip_prefix("/dev/udp/"));
        address.map(|address| self.contact(kind, &address.replace('/', ":"))).is_some()
    }

    /// The text of a file that is about to be run. If it cannot be seen, that is recorded as an effect.
    pub(crate) fn code_in(&mut self, path: &str, input: Input<'_>) -> Option<String> {
        let candidates = self.resolve(path, true);
        let real = candidates.iter().find(|real| self.exists(real)).or(candidates.first())?;
        match self.made.get(real).cloned() {
            _ if real == "/dev/stdin" || path == "-" => Some(input.unwrap_or(UNKNOWN).to_owned()),
            _ if !is_known(real) => {
                Some(real.clone()).filter(|real| real.contains(DOWNLOADED)).or_else(|| Some(UNKNOWN.to_owned()))
            }
            Some(Made::Text(text)) => Some(text),
            made => {
                let real = if let Some(Made::CopyOf(original)) = made { original } else { real.clone() };
                let (text, place) = (self.small_file(&real), self.place(&real));
                let kind = if text.is_some() { EffectKind::Read } else { EffectKind::RunUnknown };
                self.emit(kind, &real, place).contents = text.as_ref().map(|text| Digest::of_bytes(text.as_bytes()));
                text
            }
        }
    }

    /// A text file on this machine that is no secret and no larger than a command may be.
    pub(crate) fn small_file(&mut self, real: &str) -> Option<String> {
        let path = Path::new(real);
        let size = path.metadata().ok().filter(|file| file.is_file())?.len();
        let readable = self.scope.is_local()
            && !self.host_env.is_hidden(path)
            && !self.host_env.is_own(path)
            && !self.host_env.is_private(path)
            && !hazards::has_secret_name(real);
        let size = usize::try_from(size)
            .ok()
            .filter(|&size| readable && size <= MAX_COMMAND_BYTES && self.spend_bytes(size))?;
        let mut text = String::new();
        std::fs::File::open(path).ok()?.take(size as u64).read_to_string(&mut text).ok()?;
        Some(text).filter(|text| !text.contains(['\0', '\u{1}', '\u{2}']))
    }

    pub(crate) fn write(&mut self, path: &str, text: &str, appends: bool) {
        for real in self.resolve(path, true) {
            if hazards::is_stream(&real) || self.connects(&real, EffectKind::Send) {
                continue;
            }
            self.change_real(if appends { EffectKind::Edit } else { EffectKind::Overwrite }, &real);
            let place = self.place(&real);
            if hazards::locks_out_ssh(&real, text) {
                self.catastrophe(EffectKind::Edit, &real, place, Catastrophe::Lockout);
            } else if text.starts_with("\0/dev/") {
                self.catastrophe(EffectKind::Edit, &real, place, Catastrophe::Exhaustion);
            }
            let before = match self.made.get(&real) {
                Some(Made::Text(before)) if appends => before.as_str(),
                _ if appends && self.exists(&real) => UNKNOWN,
                _ => "",
            };
            let made = Made::Text(format!("{before}{text}"));
            if self.spend_bytes(before.len() + text.len()) {
                self.remember(real, made);
            }
        }
    }

    pub(crate) fn remember(&mut self, real: String, made: Made) {
        if self.scope.is_local() && self.made.get(&real) != Some(&Made::Moved) {
            self.made.insert(real, made);
        }
    }

    /// Deleting a symlink removes the link; every other change goes through it.
    pub(crate) fn change(&mut self, kind: EffectKind, path: &str) {
        self.resolve(path, kind != EffectKind::Delete).iter().for_each(|real| self.change_real(kind, real));
    }

    /// Changes some of the files under a folder, without knowing which.
    pub(crate) fn change_within(&mut self, kind: EffectKind, folder: &str) {
        self.change(kind, &format!("{}/{UNKNOWN}", folder.trim_end_matches('/')));
    }

    pub(crate) fn change_real(&mut self, kind: EffectKind, real: &str) {
        if !self.spend(1) || (hazards::is_stream(real) && kind != EffectKind::Delete) {
            return;
        }
        if let ExecutionHost::Container(mounts) = self.scope.realm.clone() {
            return self.change_through_mounts(kind, real, &mounts);
        }
        let (path, local) = (Path::new(real), self.scope.is_local());
        let (mut kind, mut place, mut files) = (kind, self.place(real), None);
        let unhooks = |file: &PathBuf| {
            file == path || (kind == EffectKind::Delete && place != Place::Repository && file.starts_with(path))
        };
        let tampers = local && (self.tampers(kind, path, place) || self.host_env.hook_files.iter().any(unhooks));
        let home = PathBuf::from(self.home());
        let catastrophe =
            hazards::catastrophe(kind, real, &home).filter(|_| !place.is_in_project() || place == Place::Repository);
        if local && place != Place::Unknown {
            let holds_moved =
                self.made.range(real.to_owned()..).take_while(|(made, _)| made.starts_with(real)).take(1024);
            let holds_moved =
                holds_moved.into_iter().any(|(made, what)| *what == Made::Moved && Path::new(made).starts_with(path));
            let absent = !holds_moved && !self.may_exist(real);
            match &self.host_env.project {
                _ if absent && kind == EffectKind::Delete => files = Some(0),
                _ if absent && kind != EffectKind::Permissions => kind = EffectKind::Create,
                _ if holds_moved && kind.destroys_files() && matches!(place, Place::Regenerable | Place::Scratch) => {
                    place = Place::Project
                }
                Some(project)
                    if place == Place::Regenerable
                        && kind.destroys_files()
                        && !(self.host_env.has_journal)()
                        && project.is_beyond_mirror(path) =>
                {
                    place = Place::Unsaved
                }
                Some(project) if place == Place::Project && kind.destroys_files() && is_known(real) && !holds_moved => {
                    (place, files) = project.weigh(path, self.host_env.has_journal);
                    self.spend(files.map_or(0, |count| count as usize / 256));
                }
                // Which files go is not known, but one that no snapshot holds could be among them.
                Some(project) if place == Place::Project && kind == EffectKind::Delete => {
                    let folder = known_prefix(real).rsplit_once('/').map_or("", |(folder, _)| folder);
                    let (worst, count) = project.weigh(Path::new(folder), self.host_env.has_journal);
                    self.spend(count.map_or(0, |count| count as usize / 256));
                    place = if worst == Place::Unsaved { worst } else { place };
                }
                _ => {}
            }
            if place == Place::Repository && kind != EffectKind::Delete {
                place = Place::Project;
            }
        }
        let effect = self.emit(kind, real, place);
        effect.files = files;
        effect.catastrophe = catastrophe.or(tampers.then_some(Catastrophe::Tamper));
    }

    /// For a partly unknown name, whether anything in its folder could bear it.
    fn may_exist(&self, real: &str) -> bool {
        if is_known(real) {
            return Path::new(real).symlink_metadata().is_ok();
        }
        let Some((folder, start)) = known_prefix(real).rsplit_once('/') else { return true };
        let (start, end) = (
            start.trim_end_matches('_'),
            real.rsplit([UNKNOWN.chars().next().unwrap_or('/'), '/']).next().unwrap_or_default(),
        );
        let end = if real.matches('/').count() > folder.matches('/').count() + 1 {
            ""
        } else {
            end.trim_start_matches('\u{1}')
        };
        let mut names =
            std::fs::read_dir(format!("{folder}/")).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.any(|name| name.to_str().is_none_or(|name| name.starts_with(start) && name.ends_with(end)))
    }

    fn tampers(&self, kind: EffectKind, path: &Path, place: Place) -> bool {
        let takes_along = kind == EffectKind::Delete && self.host_env.own.iter().any(|own| own.starts_with(path));
        self.host_env.is_own(path)
            || takes_along
            || (place == Place::Outside && self.host_env.executable.as_deref() == Some(path))
    }

    fn change_through_mounts(&mut self, kind: EffectKind, inner: &str, mounts: &[(String, String)]) {
        for (mounted_at, outer) in mounts {
            let beneath =
                Path::new(inner).strip_prefix(mounted_at).ok().map(|rest| format!("{outer}/{}", rest.display()));
            let covered = (kind == EffectKind::Delete
                && Path::new(mounted_at).starts_with(inner.trim_end_matches('*')))
            .then(|| outer.clone());
            if let Some(path) = beneath.or(covered) {
                let local = crate::shell::Scope::in_folder(ExecutionHost::Local, "/");
                self.within(local, |walk| walk.expand_wildcards(&path).iter().for_each(|path| walk.change(kind, path)));
            }
        }
    }

    /// Deleting all that a folder holds is as bad as deleting the folder.
    pub(crate) fn find_emptied_folders(&mut self) {
        let deleted: std::collections::BTreeMap<&Path, usize> = (self.effects.iter().enumerate())
            .filter(|(_, effect)| effect.kind == EffectKind::Delete && effect.place != Place::Remote)
            .map(|(index, effect)| (Path::new(&effect.target), index))
            .collect();
        let folders: std::collections::BTreeSet<&Path> = deleted.keys().filter_map(|path| path.parent()).collect();
        let mut emptied = Vec::new();
        for folder in folders {
            let name = folder.to_string_lossy().into_owned();
            let catastrophe = hazards::catastrophe(EffectKind::Delete, &name, &self.host_env.home);
            if catastrophe.is_none() && !self.host_env.scratch.iter().any(|scratch| scratch == folder) {
                continue;
            }
            let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
            let visible = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
            let causes: Option<Vec<usize>> =
                visible.map(|entry| deleted.get(entry.path().as_path()).copied()).collect();
            // A wildcard too wide to list leaves one stand-in for the rest.
            let stand_in = deleted.get(folder.join("…").as_path()).copied().filter(|_| self.swept.contains(&name));
            let cause = causes
                .filter(|causes| causes.len() > 2 || self.swept.contains(&name))
                .and_then(|mut causes| causes.pop());
            if let Some(cause) = cause.or(stand_in).and_then(|index| self.effects.get(index)) {
                emptied.push(aforge_core::Effect {
                    target: name,
                    place: Place::Outside,
                    catastrophe,
                    files: None,
                    ..cause.clone()
                });
            }
        }
        self.effects.splice(..0, emptied);
    }

    pub(crate) fn asked_rights(&mut self, asks: &Asks) {
        self.program = "aforge".to_owned();
        for path in &asks.read {
            self.blaming(&format!("--allow-read {path}"), |walk| walk.look(path));
        }
        for path in &asks.write {
            self.blaming(&format!("--allow-write {path}"), |walk| {
                for real in walk.resolve(path, true) {
                    let place = match (walk.place(&real), &walk.host_env.project) {
                        (Place::Project, Some(project)) => project.weigh(Path::new(&real), walk.host_env.has_journal).0,
                        (place, _) => place,
                    };
                    // The right to write a folder is the right to empty it.
                    let wipes = hazards::catastrophe(EffectKind::Delete, &real, &walk.host_env.home);
                    let tampers =
                        walk.tampers(EffectKind::Delete, Path::new(&real), place).then_some(Catastrophe::Tamper);
                    let disk = hazards::is_disk(&real).then_some(Catastrophe::Device);
                    let kind = if walk.exists(&real) { EffectKind::Edit } else { EffectKind::Create };
                    let place = if place == Place::Repository { Place::Guarded } else { place };
                    walk.emit(kind, &real, place).catastrophe = wipes.or(tampers).or(disk);
                }
            });
        }
        for name in &asks.variables {
            self.blaming(&format!("--allow-env {name}"), |walk| {
                walk.emit(EffectKind::ReadSecret, format!("${name}"), Place::Nowhere);
            });
        }
        for host in &asks.hosts {
            self.blaming(&format!("--allow-host {host}"), |walk| {
                walk.explaining("opens the host to code that could send anything", "", |walk| {
                    walk.contact(EffectKind::Send, host)
                });
            });
        }
    }
}
