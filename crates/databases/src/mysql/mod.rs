//! Saves a MySQL or MariaDB database with `mysqldump`, and restores it with `mysql`.
//!
//! These servers cannot change a schema in a transaction. So a restore that fails is followed by one of the state that it
//! began from.

mod outline;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ChildStdin;

use aforge_core::{split_port, wildcard};
use aforge_snapshot::Contents;

pub(crate) use self::outline::DumpOutline;
use crate::session::{Measured, Seen, Survey};
use crate::tools::{Invocation, LONG_TIMEOUT, QUERY_TIMEOUT, Tools};
use crate::{DatabaseError, dump};

const MAX_ANSWER_BYTES: u64 = 4 << 20;
const SYSTEM_DATABASES: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];
const NEEDED_RIGHTS: [&str; 9] =
    ["SELECT", "INSERT", "CREATE", "DROP", "ALTER", "LOCK TABLES", "SHOW VIEW", "TRIGGER", "EVENT"];
const WRITING_RIGHTS: [&str; 6] = ["ALL PRIVILEGES", "INSERT", "UPDATE", "DELETE", "DROP", "ALTER"];
/// The server counts each kind of statement. The position in InnoDB's log shows one that was already under way.
const WRITING_STATEMENTS: [&str; 11] =
    ["insert", "update", "delete", "replace", "truncate", "load", "create", "alter", "drop", "rename", "call"];
const LOG_POSITIONS: [&str; 2] = ["Innodb_lsn_current", "Innodb_redo_log_current_lsn"];
/// A restore gives up if a client keeps a table locked for this long.
const LOCK_TIMEOUT: &str = "SET SESSION lock_wait_timeout = 10;\n";

const SURVEY: &str = "
    SHOW GLOBAL STATUS;
    SHOW GRANTS;
    SELECT 'database', schema_name, (
        SELECT min(IF(command = 'Sleep', time, 0)) FROM information_schema.processlist
        WHERE CAST(db AS BINARY) = CAST(schema_name AS BINARY) AND id <> connection_id()
    ) FROM information_schema.schemata;";

/// Only an administrator can make a view, a trigger, a routine or an event that runs as somebody else.
const MEASURE: &str = "
    SELECT coalesce(sum(data_length + index_length), 0) FROM information_schema.tables WHERE table_schema = database();
    SELECT table_name FROM information_schema.views WHERE table_schema = database() AND definer <> current_user();
    SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = database() AND definer <> current_user();
    SELECT routine_name FROM information_schema.routines WHERE routine_schema = database() AND definer <> current_user();
    SELECT event_name FROM information_schema.events WHERE event_schema = database() AND definer <> current_user();";

/// One line of `SHOW GRANTS`.
struct Grant<'a> {
    rights: Vec<&'a str>,
    /// In this pattern of database names, `*` matches any text.
    databases: String,
    is_for_all_tables: bool,
}

impl<'a> Grant<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (rights, rest) = line.strip_prefix("GRANT ")?.split_once(" ON ")?;
        let (databases, tables) = rest.split_once(" TO ")?.0.rsplit_once('.')?;
        let databases = databases.trim_matches('`').replace('%', "*").replace("\\_", "_");
        Some(Self { rights: rights.split(", ").collect(), databases, is_for_all_tables: tables == "*" })
    }
}

pub(crate) fn survey(tools: &Tools<'_>) -> Result<Survey, DatabaseError> {
    let answer = query(tools, None, SURVEY)?;
    let status: BTreeMap<&str, &str> = answer.lines().filter_map(|line| line.split_once('\t')).collect();
    let grants: Vec<Grant<'_>> = answer.lines().filter_map(Grant::parse).collect();
    let can_restore = |name: &str| {
        let granted = grants.iter().filter(|grant| grant.is_for_all_tables && wildcard(&grant.databases, name));
        let rights: Vec<&str> = granted.flat_map(|grant| grant.rights.iter().copied()).collect();
        rights.contains(&"ALL PRIVILEGES") || NEEDED_RIGHTS.iter().all(|right| rights.contains(right))
    };
    let is_administration = |right: &&str| ["ALL PRIVILEGES", "SUPER"].contains(right);
    let mut survey = Survey {
        is_superuser: grants.iter().any(|grant| grant.databases == "*" && grant.rights.iter().any(is_administration)),
        seconds_up: status.get("Uptime").and_then(|seconds| seconds.parse().ok()).unwrap_or_default(),
        ..Survey::default()
    };
    for (name, quiet) in answer.lines().filter_map(|line| line.strip_prefix("database\t")?.rsplit_once('\t')) {
        let may_write = |grant: &Grant<'_>| {
            wildcard(&grant.databases, name) && grant.rights.iter().any(|it| WRITING_RIGHTS.contains(it))
        };
        let seen = Seen {
            is_writable: grants.iter().any(may_write),
            is_restorable: can_restore(name),
            server_mark: mark(&status),
            own_mark: None,
            seconds_quiet: quiet.parse().ok(),
        };
        survey.databases.extend((!SYSTEM_DATABASES.contains(&name)).then(|| (name.to_owned(), seen)));
    }
    Ok(survey)
}

fn mark(status: &BTreeMap<&str, &str>) -> Option<String> {
    let position = LOG_POSITIONS.iter().find_map(|name| status.get(name))?;
    let writes = |name: &str| {
        name.strip_prefix("Com_").is_some_and(|it| WRITING_STATEMENTS.iter().any(|kind| it.starts_with(kind)))
    };
    let counts = status.iter().filter(|(name, _)| writes(name)).filter_map(|(_, count)| count.parse::<u64>().ok());
    Some(format!("{position} {}", counts.fold(0, u64::wrapping_add)))
}

pub(crate) fn measure(tools: &Tools<'_>, name: &str) -> Result<Measured, DatabaseError> {
    let answer = query(tools, Some(name), MEASURE)?;
    let mut lines = answer.lines();
    let bytes = lines.next().and_then(|bytes| bytes.parse().ok()).unwrap_or(u64::MAX);
    Ok(Measured { bytes, foreign_object: lines.next().map(str::to_owned) })
}

pub(crate) fn dump(tools: &Tools<'_>, name: &str, file: &File) -> Result<Contents, DatabaseError> {
    // With `loose`, MariaDB's program passes over the options that only MySQL's has.
    let arguments =
        "--single-transaction --add-drop-database --routines --events --hex-blob --skip-comments --no-tablespaces
                     --max-allowed-packet=1G --loose-set-gtid-purged=OFF --loose-column-statistics=0 --databases --";
    let invocation = invocation(tools, &tools.dumper, arguments.split_whitespace().chain([name]));
    let save = |output| dump::save(output, file, DumpOutline::default(), tools.databases.on_progress);
    tools.databases.run(invocation, |_| Ok(()), save)
}

/// Takes the database from the `present` dump's state to the `wanted` one's, where `None` is its absence.
pub(crate) fn restore(
    tools: &Tools<'_>,
    name: &str,
    present: Option<&Path>,
    wanted: Option<&Path>,
) -> Result<(), DatabaseError> {
    for saved in present.into_iter().chain(wanted) {
        let read = dump::open(saved).and_then(|mut script| io::copy(&mut script, &mut io::sink()));
        read.map_err(|error| DatabaseError::obstacle(format!("its checkpoint is damaged ({error})")))?;
    }
    let Err(error) = replace(tools, name, wanted) else { return Ok(()) };
    // A client's lock stops the first statement, and then nothing has changed.
    if error.to_string().contains("Lock wait timeout") {
        return Err(error);
    }
    match replace(tools, name, present) {
        Ok(()) => Err(error),
        Err(again) => Err(DatabaseError::Obstacle(format!("{error}; it may be half restored, since then {again}"))),
    }
}

fn replace(tools: &Tools<'_>, name: &str, saved: Option<&Path>) -> Result<(), DatabaseError> {
    let feed = |input: &mut ChildStdin| {
        input.write_all(LOCK_TIMEOUT.as_bytes())?;
        match saved {
            Some(saved) => io::copy(&mut dump::open(saved)?, input).map(drop),
            None => writeln!(input, "DROP DATABASE IF EXISTS `{}`;", name.replace('`', "``")),
        }
    };
    let invocation = invocation(tools, &tools.client, ["--batch", "--comments", "--max-allowed-packet=1G"]);
    tools.databases.run(invocation, feed, |mut output| io::copy(&mut output, &mut io::sink()).map(drop))
}

/// Returns a line for each row, with tabs between its columns.
fn query(tools: &Tools<'_>, database: Option<&str>, sql: &str) -> Result<String, DatabaseError> {
    let mut invocation = invocation(tools, &tools.client, ["--batch", "--raw", "--skip-column-names"]);
    invocation.arguments.extend(database.map(|name| format!("--database={name}")));
    invocation.timeout = QUERY_TIMEOUT;
    let read = |output: std::process::ChildStdout| io::read_to_string(output.take(MAX_ANSWER_BYTES));
    tools.databases.run(invocation, |input| input.write_all(sql.as_bytes()), read)
}

fn invocation<'a, 'b>(tools: &'a Tools<'a>, program: &Path, more: impl IntoIterator<Item = &'b str>) -> Invocation<'a> {
    let login = tools.login;
    let mut arguments = vec!["--no-defaults".to_owned(), "--default-character-set=utf8mb4".to_owned()];
    match split_port(&login.route) {
        (_, Some(port)) => arguments.extend(["--protocol=TCP".to_owned(), format!("--port={port}")]),
        (socket, None) => arguments.push(format!("--socket={socket}")),
    }
    arguments.extend(login.user.iter().map(|user| format!("--user={user}")));
    arguments.extend(more.into_iter().map(str::to_owned));
    Invocation {
        program: program.to_owned(),
        arguments,
        variables: Vec::from_iter(login.password.clone().map(|password| ("MYSQL_PWD", password))),
        service: Some(&login.route),
        timeout: LONG_TIMEOUT,
        ..Invocation::default()
    }
}
