//! One project's store: its mirror, and the records of what runs changed.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::Operation;
use aforge_inspect::Project;
use jiff::Timestamp;
use rusqlite::{Connection, Params, Transaction, TransactionBehavior};

use super::content::copy_out;
use super::node::is_in_git;
use super::scan::{Listing, Scan};
use super::{Change, Node, Retention, SnapshotError, Watcher, at};

/// Each format's changes to the one before it.
const FORMATS: [&str; 2] = ["
    CREATE TABLE chunks (id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
    CREATE TABLE folders (path BLOB NOT NULL UNIQUE, listing BLOB NOT NULL);
    CREATE TABLE records (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, time INTEGER NOT NULL, open INTEGER NOT NULL,
        kind TEXT NOT NULL, undoes TEXT, undone INTEGER NOT NULL DEFAULT 0, shared INTEGER NOT NULL DEFAULT 0,
        unguarded BLOB NOT NULL, scope BLOB NOT NULL, session TEXT, git_state BLOB, closed INTEGER
    );
    CREATE INDEX open_records ON records (seq) WHERE open;
    CREATE TABLE changes (
        record INTEGER NOT NULL, path BLOB NOT NULL, before BLOB NOT NULL, after BLOB NOT NULL, PRIMARY KEY (record, path)
    ) WITHOUT ROWID;
    CREATE TABLE usage (one INTEGER PRIMARY KEY, time INTEGER NOT NULL, days INTEGER NOT NULL, mib INTEGER NOT NULL);", "
    ALTER TABLE records ADD outside BLOB NOT NULL DEFAULT x'00';"];
pub(super) const ADD_CHANGE: &str = "INSERT INTO changes VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET after = ?4";
pub(super) const UNDOABLE: &str = "kind IN ('run', 'tool') AND NOT undone AND NOT open";
/// Another run may be taking the project's first snapshot.
const LOCK_PATIENCE: Duration = Duration::from_secs(3600);
/// After this long a correct but longer diff is taken.
const DIFF_PATIENCE: Duration = Duration::from_secs(1);

pub struct Store {
    pub(super) connection: Connection,
    pub(super) file: PathBuf,
    pub(super) root: PathBuf,
    /// What this process has added, so that it knows when to collect.
    pub(super) added_bytes: u64,
}

#[derive(Debug, Clone)]
pub struct Record {
    pub(super) seq: i64,
    pub id: String,
    pub(super) is_open: bool,
    pub(crate) kind: Kind,
    pub(crate) began: i64,
    /// Other runs were under way at the same time, so some of its changes may be theirs.
    pub is_shared: bool,
    pub(crate) unguarded: Vec<PathBuf>,
    /// If there are any, the only paths that it holds.
    scope: Vec<PathBuf>,
    /// The paths beyond the project that it holds too.
    pub(crate) outside: Vec<PathBuf>,
    undoes: Option<String>,
    pub(super) git_state: Option<Vec<u8>>,
    pub(super) closed: Option<i64>,
    /// For a whole session, its records in order.
    pub(super) parts: Vec<Record>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Kind {
    #[default]
    Run,
    /// An edit that an agent makes itself, after the process that opened the record has gone.
    Tool,
    /// Lasts as long as the processes that a run leaves behind.
    Job,
    /// Reverts all or part of another record.
    Reversal,
}

#[derive(Default)]
pub(crate) struct Purpose<'a> {
    pub kind: Kind,
    pub unguarded: &'a [PathBuf],
    pub scope: &'a [PathBuf],
    pub outside: &'a [PathBuf],
    pub session: Option<&'a str>,
    pub undoes: Option<&'a str>,
}

impl Record {
    /// What a person approved in another record, or is undoing, is not this record's to answer for.
    fn holds(&self, path: &Path, open: &[Self]) -> bool {
        let frees = |record: &Self| record.unguarded.iter().any(|free| path.starts_with(free));
        let is_anothers =
            |other: &Self| (frees(other) && !frees(self)) || (other.undoes.is_some() && self.kind == Kind::Job);
        let is_in_scope =
            self.scope.is_empty() || self.scope.iter().any(|named| named.starts_with(path) || path.starts_with(named));
        is_in_scope && (self.kind == Kind::Reversal || !open.iter().any(is_anothers))
    }
}

/// The lock shows other processes that this record's owner is alive.
pub(crate) struct OpenRecord {
    pub record: Record,
    _lock: File,
    /// The files that no snapshot holds, and whether any of them is new.
    pub unsaved: Vec<PathBuf>,
    pub has_new_unsaved: bool,
}

impl Store {
    pub(crate) fn open(file: &Path, root: &Path) -> Result<Self, SnapshotError> {
        if let Some(folder) = file.parent().filter(|folder| !folder.is_dir()) {
            std::fs::create_dir_all(folder).map_err(at(folder))?;
        }
        let connection = aforge_vault::open_database(file, &FORMATS)?;
        connection.busy_timeout(LOCK_PATIENCE)?;
        Ok(Self { connection, file: file.to_owned(), root: root.to_owned(), added_bytes: 0 })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(super) fn lock(&self, is_durable: bool) -> Result<Transaction<'_>, SnapshotError> {
        self.connection.pragma_update(None, "synchronous", if is_durable { "FULL" } else { "NORMAL" })?;
        Ok(Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)?)
    }

    /// Brings the mirror up to date. Returns the files that it cannot hold, whether any is new, and the bytes added.
    pub(super) fn sync(&self, watcher: Watcher<'_>) -> Result<(Vec<PathBuf>, bool, u64), SnapshotError> {
        let (open, mut has_new_unsaved) = (self.records("open", [])?, false);
        let mut add = self.connection.prepare_cached(ADD_CHANGE)?;
        let mut on_change = |change: Change| {
            has_new_unsaved |= matches!(change.after, Some(Node::Unsaved { .. }))
                && !matches!(change.before, Some(Node::Unsaved { .. }));
            open.iter().filter(|record| record.holds(&change.path, &open)).try_for_each(|record| {
                let (before, after) = (postcard::to_stdvec(&change.before)?, postcard::to_stdvec(&change.after)?);
                Ok(add.execute((record.seq, change.path.as_os_str().as_bytes(), before, after)).map(drop)?)
            })
        };
        let project = Project::at(&self.root);
        let Scan { unsaved, saver, .. } = Scan::run(&self.connection, (&project, None), watcher, &mut on_change)?;
        let added = saver.added_bytes;
        drop(saver);
        Ok((unsaved, has_new_unsaved, added))
    }

    /// When this returns, the project as it now is can be brought back, even after a power cut.
    pub(crate) fn begin(
        &mut self,
        id: &str,
        purpose: &Purpose<'_>,
        keep: Retention,
        watcher: Watcher<'_>,
    ) -> Result<OpenRecord, SnapshotError> {
        let path = self.lock_file(id);
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(at(&path))?;
        let transaction = self.lock(true)?;
        let (unsaved, has_new_unsaved, added) = self.sync(watcher).inspect_err(|_| _ = std::fs::remove_file(&path))?;
        let Purpose { kind, unguarded, scope, outside, session, undoes } = *purpose;
        let outside = postcard::to_stdvec(outside)?;
        let (unguarded, scope, now) =
            (postcard::to_stdvec(unguarded)?, postcard::to_stdvec(scope)?, Timestamp::now().as_second());
        if kind == Kind::Tool {
            // An earlier try at the same edit, which came to nothing.
            let is_empty = "NOT EXISTS (SELECT 1 FROM changes WHERE record = seq)";
            transaction.execute(
                &format!("DELETE FROM records WHERE open AND kind = 'tool' AND scope = ?1 AND {is_empty}"),
                [&scope],
            )?;
        }
        let is_shared = matches!(kind, Kind::Run | Kind::Tool)
            && transaction.execute("UPDATE records SET shared = 1 WHERE open AND kind = 'run'", [])? > 0
            && kind == Kind::Run;
        transaction.execute(
            "INSERT INTO records (id, time, open, kind, undoes, shared, unguarded, scope, session, outside)
             VALUES (?1, ?2, 1, ?3, ?4, ?5, ?6, ?7, ?8, ?9)",
            (id, now, <&str>::from(kind), undoes, is_shared || kind == Kind::Job, unguarded, scope, session, outside),
        )?;
        transaction.execute("INSERT OR REPLACE INTO usage VALUES (1, ?1, ?2, ?3)", (now, keep.days, keep.mib))?;
        let record = self.find(id)?;
        self.look_outside(&record, true)?;
        transaction.commit()?;
        self.added_bytes += added;
        if kind == Kind::Tool {
            std::fs::remove_file(&path).map_err(at(&path))?;
        }
        Ok(OpenRecord { record, _lock: lock, unsaved, has_new_unsaved })
    }

    /// Syncs, and returns what the record holds so far. If `closes` accepts that, the record is closed.
    pub(crate) fn settle(
        &mut self,
        record: &Record,
        watcher: Watcher<'_>,
        closes: impl FnOnce(&Self, &[Change]) -> bool,
    ) -> Result<Vec<Change>, SnapshotError> {
        let transaction = self.lock(false)?;
        let (.., added) = self.sync(watcher)?;
        self.look_outside(record, false)?;
        let mut changes = self.changes(record)?;
        changes.retain(|change| change.before != change.after);
        let is_closed = closes(self, &changes);
        // Until then, these rows are all that says how a path outside the project was.
        if is_closed {
            transaction.execute("DELETE FROM changes WHERE record = ?1 AND before = after", [record.seq])?;
        }
        if is_closed && changes.is_empty() {
            transaction.execute("DELETE FROM records WHERE seq = ?1", [record.seq])?;
        } else if is_closed {
            let git_state = changes.iter().any(Change::is_in_git).then(|| self.git_state()).transpose()?;
            let row = (record.seq, git_state, Timestamp::now().as_microsecond());
            transaction.execute("UPDATE records SET open = 0, git_state = ?2, closed = ?3 WHERE seq = ?1", row)?;
        }
        transaction.commit()?;
        self.added_bytes += added;
        if is_closed {
            // A lock file that stays behind is only litter.
            let _ = std::fs::remove_file(self.lock_file(&record.id));
        }
        Ok(changes)
    }

    /// Forgets a record that turned out not to be needed.
    pub(crate) fn discard(&self, open: OpenRecord) -> Result<(), SnapshotError> {
        let (transaction, lock_file) = (self.lock(false)?, self.lock_file(&open.record.id));
        transaction.execute("DELETE FROM changes WHERE record = ?1", [open.record.seq])?;
        transaction.execute("DELETE FROM records WHERE seq = ?1", [open.record.seq])?;
        transaction.commit()?;
        std::fs::remove_file(&lock_file).map_err(at(&lock_file))
    }

    pub(crate) fn open_tool_records(&self) -> Result<Vec<Record>, SnapshotError> {
        self.records("open AND kind = 'tool'", [])
    }

    /// Takes over a record whose process was killed before it could close it.
    pub(crate) fn adopt_abandoned(&self) -> Result<Option<OpenRecord>, SnapshotError> {
        let adopt = |record: Record| {
            let lock = File::create(self.lock_file(&record.id)).ok().filter(|file| file.try_lock().is_ok())?;
            // Its owner may have closed it a moment ago.
            let record = self.find(&record.id).ok().filter(|record| record.is_open)?;
            Some(OpenRecord { record, _lock: lock, unsaved: Vec::new(), has_new_unsaved: false })
        };
        Ok(self.records("open AND kind != 'tool'", [])?.into_iter().find_map(adopt))
    }

    fn lock_file(&self, id: &str) -> PathBuf {
        self.file.with_file_name(format!("{id}.running"))
    }

    /// Undoing an undo brings back the run that it undid, and so on down the chain.
    pub(crate) fn mark_undone(&self, id: &str) -> Result<(), SnapshotError> {
        let sql = "WITH RECURSIVE chain(id, undone) AS (
                SELECT ?1, 1 UNION SELECT records.undoes, NOT chain.undone FROM records JOIN chain USING (id)
            ) UPDATE records SET undone = chain.undone FROM chain
            WHERE chain.id = records.id OR (chain.id = ?2 || records.session AND NOT records.open AND records.kind != 'job')";
        Ok(self.connection.execute(sql, [id, Operation::SESSION]).map(drop)?)
    }

    pub fn find(&self, id: &str) -> Result<Record, SnapshotError> {
        if let Some(session) = id.strip_prefix(Operation::SESSION) {
            return self.session(session);
        }
        self.records("id = ?1", [id])?.pop().ok_or_else(|| SnapshotError::Missing(id.to_owned()))
    }

    /// The last run that changed files and has not been undone.
    pub fn last_run(&self) -> Result<Option<Record>, SnapshotError> {
        Ok(self.records(&format!("seq = (SELECT max(seq) FROM records WHERE {UNDOABLE})"), [])?.pop())
    }

    pub(super) fn records(&self, filter: &str, params: impl Params) -> Result<Vec<Record>, SnapshotError> {
        let sql = format!(
            "SELECT seq, id, open, shared, unguarded, git_state, kind, time, scope, undoes, closed, outside FROM records WHERE {filter} ORDER BY seq"
        );
        let mut query = self.connection.prepare_cached(&sql)?;
        let records = query.query_and_then(params, |row| {
            let unguarded = postcard::from_bytes(&row.get::<_, Vec<u8>>(4)?)?;
            Ok(Record {
                seq: row.get(0)?,
                id: row.get(1)?,
                is_open: row.get(2)?,
                is_shared: row.get(3)?,
                unguarded,
                git_state: row.get(5)?,
                kind: row
                    .get::<_, String>(6)?
                    .parse()
                    .map_err(|_| SnapshotError::Damaged("a record of no known kind".to_owned()))?,
                began: row.get(7)?,
                scope: postcard::from_bytes(&row.get::<_, Vec<u8>>(8)?)?,
                undoes: row.get(9)?,
                closed: row.get(10)?,
                outside: postcard::from_bytes(&row.get::<_, Vec<u8>>(11)?)?,
                parts: Vec::new(),
            })
        })?;
        records.collect()
    }

    /// Each folder comes just before what is in it.
    pub fn changes(&self, record: &Record) -> Result<Vec<Change>, SnapshotError> {
        if !record.parts.is_empty() {
            return Ok(self.joined_changes(&record.parts)?.0);
        }
        let mut query = self.connection.prepare_cached("SELECT path, before, after FROM changes WHERE record = ?1")?;
        let rows = query.query_and_then([record.seq], |row| {
            let node = |column| Ok::<_, SnapshotError>(postcard::from_bytes(&row.get::<_, Vec<u8>>(column)?)?);
            Ok(Change { path: OsStr::from_bytes(&row.get::<_, Vec<u8>>(0)?).into(), before: node(1)?, after: node(2)? })
        })?;
        let mut changes = rows.collect::<Result<Vec<_>, SnapshotError>>()?;
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(changes)
    }

    /// The hunks of a unified diff, unless either side is binary or longer than `most`.
    pub fn hunks(&self, change: &Change, most: u64) -> Result<Option<String>, SnapshotError> {
        let diff = |[old, new]: [String; 2]| {
            similar::TextDiff::configure().timeout(DIFF_PATIENCE).diff_lines(&old, &new).unified_diff().to_string()
        };
        Ok(self.texts(change, most)?.map(diff))
    }

    /// What a path held before and after, unless either is binary or longer than `most`.
    fn texts(&self, change: &Change, most: u64) -> Result<Option<[String; 2]>, SnapshotError> {
        let text = |node: &Option<Node>| match node {
            Some(node @ (Node::File { .. } | Node::Link(_))) => self
                .contents(node, most)
                .map(|bytes| bytes.and_then(|bytes| String::from_utf8(bytes).ok()).filter(|text| !text.contains('\0'))),
            _ => Ok(Some(String::new())),
        };
        Ok(text(&change.before)?.zip(text(&change.after)?).map(Into::into))
    }

    /// A file's bytes or a symlink's target. `None` for anything else, or if it is longer than `most`.
    pub(crate) fn contents(&self, node: &Node, most: u64) -> Result<Option<Vec<u8>>, SnapshotError> {
        let mut bytes = Vec::new();
        match node {
            Node::File { content, size, .. } if *size <= most => {
                copy_out(&self.connection, content, *size, &mut bytes, &self.file)?
            }
            Node::Link(target) => bytes.clone_from(target),
            _ => return Ok(None),
        }
        Ok(Some(bytes))
    }

    /// A digest of the refs, logs and settings of every repository. Objects and the index are left out: the first are
    /// only ever added to, and the second is rewritten by any `git status`.
    pub(super) fn git_state(&self) -> Result<Vec<u8>, SnapshotError> {
        let mut query = self
            .connection
            .prepare("SELECT path, listing FROM folders WHERE instr(path, CAST('/.git' AS BLOB)) ORDER BY path")?;
        let (mut rows, mut hasher) = (query.query([])?, blake3::Hasher::new());
        while let Some(row) = rows.next()? {
            let folder: Vec<u8> = row.get(0)?;
            let path = Path::new(OsStr::from_bytes(&folder));
            if is_in_git(path) && !is_git_object(path) {
                let listing: Listing = postcard::from_bytes(&row.get::<_, Vec<u8>>(1)?)?;
                let nodes: Vec<_> = listing
                    .iter()
                    .filter(|(name, _)| *name != b"index")
                    .map(|(name, entry)| (name, &entry.node))
                    .collect();
                hasher.update(&postcard::to_stdvec(&(&folder, nodes))?);
            }
        }
        Ok(hasher.finalize().as_bytes().to_vec())
    }
}

pub(super) fn is_git_object(path: &Path) -> bool {
    path.iter().skip_while(|name| *name != ".git").any(|name| name == "objects")
}
