//! Reads commits and the files in them from a repository that a run may have tampered with.
//!
//! Git is given only the objects, and none of the repository's settings. Each object is checked against its id.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

use aforge_core::is_object_id;
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::plain_git::PlainGit;

const MAX_OBJECT_BYTES: u64 = 16 << 20;
/// A walk through the history stops after this many commits.
const MAX_COMMITS: usize = 20_000;
const SHA256_ID_LEN: usize = 64;
const FOLDER_MODE: &[u8] = b"40000";

/// A file in a commit.
#[derive(PartialEq, Eq)]
pub(super) struct Blob {
    pub is_symlink: bool,
    pub bytes: Vec<u8>,
}

/// A running `git cat-file`, through which objects are read.
pub(crate) struct Objects {
    git: Child,
    answers: BufReader<ChildStdout>,
    parents: HashMap<String, Vec<String>>,
    _empty_repository: PlainGit,
}

impl Objects {
    /// Starts git on the objects of the repository whose folder is `common`.
    pub(crate) fn open(common: &Path, state: &Path) -> io::Result<Self> {
        let repository = PlainGit::new(common, state)?;
        let mut command = repository.command();
        let mut git = command.args(["cat-file", "--batch"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(git.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        Ok(Self { git, answers, parents: HashMap::new(), _empty_repository: repository })
    }

    /// Returns the commits that `tips` lead to, nearest first. The walk does not go past one in `known`.
    pub(super) fn history(&mut self, tips: impl IntoIterator<Item = String>, known: &HashSet<String>) -> Vec<String> {
        let mut waiting: VecDeque<String> = tips.into_iter().collect();
        let mut seen = HashSet::new();
        let mut commits = Vec::new();
        while commits.len() < MAX_COMMITS
            && let Some(id) = waiting.pop_front()
        {
            if !seen.insert(id.clone()) {
                continue;
            }
            if !known.contains(&id) {
                waiting.extend(self.parents_of(&id));
            }
            commits.push(id);
        }
        commits
    }

    /// Says whether `ancestor` can be proved to be in the history of `tip`.
    pub(crate) fn leads_to(&mut self, tip: &str, ancestor: &str) -> bool {
        let mut waiting = VecDeque::from([tip.to_owned()]);
        let mut seen = HashSet::new();
        while seen.len() < MAX_COMMITS
            && let Some(id) = waiting.pop_front()
        {
            if id == ancestor {
                return true;
            }
            if seen.insert(id.clone()) {
                waiting.extend(self.parents_of(&id));
            }
        }
        false
    }

    /// Returns the file at `path` in a commit, or `None` if it has none there. Fails if that cannot be proved.
    pub(super) fn file_in(&mut self, commit: &str, path: &Path) -> io::Result<Option<Blob>> {
        let header = self.read(commit)?;
        let mut id = header_ids(&header, "tree ").next().ok_or(io::ErrorKind::InvalidData)?;
        let mut mode = FOLDER_MODE.to_vec();
        for name in path {
            if mode != FOLDER_MODE {
                return Ok(None);
            }
            let Some(entry) = entry_in(&self.read(&id)?, name.as_bytes(), id.len() / 2) else { return Ok(None) };
            (mode, id) = entry;
        }
        if mode == FOLDER_MODE {
            return Ok(None);
        }
        Ok(Some(Blob { is_symlink: mode == b"120000", bytes: self.read(&id)? }))
    }

    /// A tag leads to what it names, as a commit does to its parents. An object that cannot be read leads nowhere.
    fn parents_of(&mut self, id: &str) -> Vec<String> {
        if let Some(known) = self.parents.get(id) {
            return known.clone();
        }
        let object = self.read(id).unwrap_or_default();
        let parents: Vec<String> = header_ids(&object, "parent ").chain(header_ids(&object, "object ")).collect();
        self.parents.insert(id.to_owned(), parents.clone());
        parents
    }

    fn read(&mut self, id: &str) -> io::Result<Vec<u8>> {
        if !is_object_id(id) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.git.stdin.as_ref().ok_or(io::ErrorKind::BrokenPipe)?.write_all(format!("{id}\n").as_bytes())?;
        let mut header = String::new();
        self.answers.read_line(&mut header)?;
        let [_, kind, size] = header.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(io::ErrorKind::NotFound.into());
        };
        let length: u64 = size.parse().map_err(io::Error::other)?;
        let mut bytes = Vec::new();
        (&mut self.answers).take(length.min(MAX_OBJECT_BYTES)).read_to_end(&mut bytes)?;
        // What is left of a larger object is passed over, and so is the newline after it.
        io::copy(
            &mut (&mut self.answers).take(length.saturating_sub(MAX_OBJECT_BYTES).saturating_add(1)),
            &mut io::sink(),
        )?;

        let mut hash =
            digest::Context::new(if id.len() == SHA256_ID_LEN { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY });
        hash.update(format!("{kind} {size}\0").as_bytes());
        hash.update(&bytes);
        if hex::encode(hash.finish()) != id {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(bytes)
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        // Git may have ended already.
        let _ = self.git.kill();
        let _ = self.git.wait();
    }
}

/// Yields the ids on those lines of a commit's or a tag's header that begin with `field`.
fn header_ids<'a>(object: &'a [u8], field: &'a str) -> impl Iterator<Item = String> + 'a {
    let header = object.split(|byte| *byte == b'\n').take_while(|line| !line.is_empty());
    header.filter_map(move |line| Some(std::str::from_utf8(line).ok()?.strip_prefix(field)?.to_owned()))
}

/// Returns the mode and the id of the entry `name` in a tree.
fn entry_in(mut tree: &[u8], name: &[u8], id_len: usize) -> Option<(Vec<u8>, String)> {
    loop {
        let heading = tree.split_off(..tree.iter().position(|byte| *byte == 0)?)?;
        let id = tree.split_off(..=id_len)?.get(1..)?;
        let (mode, entry) = heading.split_at(heading.iter().position(|byte| *byte == b' ')?);
        if entry.get(1..) == Some(name) {
            return Some((mode.to_vec(), hex::encode(id)));
        }
    }
}
