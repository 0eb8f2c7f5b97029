//! The process that opens an SQLite database, inside a sandbox.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use aforge_sandbox::send;
use aforge_snapshot::{Contents, Table};
use rusqlite::backup::{Backup, StepResult};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};
use serde::{Deserialize, Serialize};

use crate::dump::add_to_schema;

/// With this first argument, the binary is the helper.
pub const SQLITE_ARGUMENT: &str = "__sqlite";
pub(super) const SAVE: &str = "save";
pub(super) const RESTORE: &str = "restore";
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const PAGES_IN_STEP: i32 = 2048;
const HEADER_LEN: usize = 100;
/// These parts of the header differ between a database and its copy: the journal's mode, and counts of changes.
const UNSTABLE_FIELDS: [Range<usize>; 4] = [18..20, 24..28, 40..44, 92..100];

/// What the helper tells aforge while it saves.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// It has copied this many bytes so far.
    Copied(u64),
    Saved(Contents),
}

/// Carries out `save DATABASE CHECKPOINT` or `restore DATABASE CHECKPOINT`, and returns the exit status.
pub fn sqlite_main(arguments: &[OsString]) -> u8 {
    let result = match arguments {
        [task, database, checkpoint] if task == SAVE => save(database.as_ref(), checkpoint.as_ref()),
        [task, database, checkpoint] if task == RESTORE => restore(database.as_ref(), checkpoint.as_ref()),
        _ => Err("it was given no task".into()),
    };
    let Err(error) = result else { return 0 };
    // The status tells of the failure even if this is lost.
    let _ = writeln!(io::stderr(), "SQLite: {error}");
    1
}

fn save(path: &Path, checkpoint: &Path) -> Result<(), Box<dyn Error>> {
    let database = open(path)?;
    // One read transaction gives the summary and the copy the same state.
    database.execute_batch("BEGIN")?;
    let tables = tables_of(&database)?;
    let page_size: u32 = database.pragma_query_value(None, "page_size", |row| row.get(0))?;
    let mut copy = Connection::open(checkpoint)?;
    copy.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
    let mut copied = 0;
    copy_pages(&database, &mut copy, || {
        copied += u64::from(page_size) * u64::from(PAGES_IN_STEP.unsigned_abs());
        tell(&Message::Copied(copied))
    })?;
    drop((copy, database));
    Ok(tell(&Message::Saved(Contents { digest: digest_of(checkpoint)?, tables }))?)
}

fn restore(path: &Path, checkpoint: &Path) -> Result<(), Box<dyn Error>> {
    let escaped = checkpoint.to_string_lossy().replace('%', "%25").replace('?', "%3f").replace('#', "%23");
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let saved = Connection::open_with_flags(format!("file:{escaped}?immutable=1"), flags)?;
    copy_pages(&saved, &mut open(path)?, || Ok(()))
}

fn open(path: &Path) -> rusqlite::Result<Connection> {
    // The last connection to close would otherwise fold in a log that it found, and so change the project's files.
    let has_log = super::log_of(path).exists();
    let database =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NOFOLLOW)?;
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log)?;
    database.busy_timeout(BUSY_TIMEOUT)?;
    Ok(database)
}

fn copy_pages(
    from: &Connection,
    to: &mut Connection,
    mut after_step: impl FnMut() -> io::Result<()>,
) -> Result<(), Box<dyn Error>> {
    let backup = Backup::new(from, to)?;
    loop {
        match backup.step(PAGES_IN_STEP)? {
            StepResult::Done => return Ok(()),
            StepResult::More => after_step()?,
            _ => return Err("another program keeps the database locked".into()),
        }
    }
}

fn tables_of(database: &Connection) -> rusqlite::Result<BTreeMap<String, Table>> {
    let mut tables: BTreeMap<String, Table> = BTreeMap::new();
    let sql = "SELECT tbl_name, sql, type = 'table' AND rootpage > 0 FROM sqlite_schema
               WHERE sql IS NOT NULL AND tbl_name NOT GLOB 'sqlite_*' ORDER BY name";
    let mut query = database.prepare(sql)?;
    for object in query.query_map([], |row| <(String, String, bool)>::try_from(row))? {
        let (name, definition, has_rows) = object?;
        let count = format!("SELECT count(*) FROM \"{}\"", name.replace('"', "\"\""));
        let table = tables.entry(name).or_default();
        add_to_schema(table, definition.as_bytes());
        if has_rows {
            // A table that needs one of the application's own collations cannot be counted, but it can be copied.
            table.rows = database.query_row(&count, [], |row| row.get(0)).map_or(0, i64::unsigned_abs);
        }
    }
    Ok(tables)
}

fn digest_of(checkpoint: &Path) -> io::Result<[u8; 32]> {
    let (mut file, mut header) = (File::open(checkpoint)?, [0; HEADER_LEN]);
    file.read_exact(&mut header)?;
    for field in UNSTABLE_FIELDS {
        header.get_mut(field).unwrap_or_default().fill(0);
    }
    Ok(blake3::Hasher::new().update(&header).update_reader(file)?.finalize().into())
}

fn tell(message: &Message) -> io::Result<()> {
    let mut out = io::stdout().lock();
    send(&mut out, message)?;
    out.flush()
}
