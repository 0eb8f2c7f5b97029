//! Saves a PostgreSQL database with `pg_dump`, and restores it with `psql` in one transaction.

mod queries;
mod script;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use aforge_snapshot::Contents;

pub(crate) use self::queries::{drop_database, may_change_tables, measure, survey};
pub(crate) use self::script::{DumpOutline, Part, write_part};
use crate::listeners::port_of;
use crate::session::Survey;
use crate::tools::{Invocation, LONG_TIMEOUT, Tools};
use crate::{DatabaseError, dump};

pub(crate) fn dump(tools: &Tools<'_>, name: &str, file: &File) -> Result<Contents, DatabaseError> {
    let arguments = ["--create", "--no-subscriptions", "--no-password", "--lock-wait-timeout=30s"];
    let save = |output| dump::save(output, file, DumpOutline::default(), tools.databases.on_progress);
    tools.databases.run(invocation(tools, &tools.dumper, &arguments, name), |_| Ok(()), save)
}

/// Clients stay connected, since the database is emptied and filled again in place.
pub(crate) fn restore(tools: &Tools<'_>, survey: &Survey, name: &str, saved: &Path) -> Result<(), DatabaseError> {
    let contents = Part::Contents { is_superuser: survey.is_superuser };
    if survey.databases.contains_key(name) {
        return run_part(tools, name, saved, contents);
    }
    let other = queries::other_database(survey.databases.keys(), name);
    run_part(tools, other, saved, Part::Creation)?;
    // If it cannot be dropped again, an empty database is left, which the next undo fills.
    run_part(tools, name, saved, contents).inspect_err(|_| _ = drop_database(tools.login, name))
}

fn run_part(tools: &Tools<'_>, database: &str, saved: &Path, part: Part) -> Result<(), DatabaseError> {
    let arguments = ["--no-psqlrc", "--quiet", "--no-password", "--set=ON_ERROR_STOP=1"];
    let feed = |input: &mut std::process::ChildStdin| {
        let mut input = BufWriter::new(input);
        write_part(dump::open(saved)?, part, &mut input)?;
        input.flush()
    };
    let discard = |mut output| io::copy(&mut output, &mut io::sink()).map(drop);
    tools.databases.run(invocation(tools, &tools.client, &arguments, database), feed, discard)
}

fn invocation<'a>(tools: &'a Tools<'a>, program: &Path, arguments: &[&str], database: &str) -> Invocation<'a> {
    let login = tools.login;
    let mut variables = vec![
        ("PGHOST", host_of(&login.route)),
        ("PGPORT", port_of(&login.route).unwrap_or_default().to_string()),
        ("PGDATABASE", database.to_owned()),
        ("PGAPPNAME", queries::APPLICATION.to_owned()),
        ("PGOPTIONS", "-c client_min_messages=error".to_owned()),
        ("PGCONNECT_TIMEOUT", "10".to_owned()),
        ("PGSSLMODE", "disable".to_owned()),
        ("PGGSSENCMODE", "disable".to_owned()),
    ];
    variables.extend(login.user.clone().map(|user| ("PGUSER", user)));
    variables.extend(login.password.clone().map(|password| ("PGPASSWORD", password)));
    Invocation {
        program: program.to_owned(),
        arguments: arguments.iter().map(|argument| (*argument).to_owned()).collect(),
        variables,
        service: Some(&login.route),
        timeout: LONG_TIMEOUT,
        ..Invocation::default()
    }
}

/// PostgreSQL's clients name a socket by its folder.
fn host_of(route: &str) -> String {
    let folder = PathBuf::from(route).parent().filter(|_| route.starts_with('/')).map(Path::to_owned);
    folder.map_or_else(|| "localhost".to_owned(), |folder| folder.to_string_lossy().into_owned())
}
