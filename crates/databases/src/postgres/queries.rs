//! Asks PostgreSQL the quick questions from this process, since every run that connects waits for their answers.

use std::str::FromStr;

use tokio_postgres::error::SqlState;
use tokio_postgres::{Config, NoTls, SimpleQueryMessage, SimpleQueryRow};

use crate::DatabaseError;
use crate::listeners::port_of;
use crate::logins::Login;
use crate::session::{Measured, Seen, Survey};
use crate::tools::QUERY_TIMEOUT;

/// aforge's own connections have this name, and are not counted as somebody else's.
pub(super) const APPLICATION: &str = "aforge";
/// One of these is connected to when the database that is meant does not exist.
const USUAL_DATABASES: [&str; 2] = ["postgres", "template1"];

/// The snapshot moves with every transaction that writes. From version 15 a client's counts are all in once it has gone.
const SURVEY: &str = "
    WITH others AS (
        SELECT datid, usesysid, application_name, state_change, backend_xid
        FROM pg_stat_get_activity(NULL) WHERE pid <> pg_backend_pid()
    )
    SELECT datname, current_setting('is_superuser') = 'on', current_setting('server_version_num')::int / 10000,
        extract(epoch FROM now() - pg_postmaster_start_time()), pg_has_role(datdba, 'USAGE'),
        concat_ws(' ', oid, extract(epoch FROM pg_postmaster_start_time()), txid_current_snapshot()),
        CASE WHEN current_setting('server_version_num')::int >= 150000 AND current_setting('track_counts')::bool
                AND NOT EXISTS (SELECT FROM others WHERE datid = oid AND application_name <> 'aforge')
            THEN concat_ws(' ', oid, extract(epoch FROM pg_postmaster_start_time()),
                extract(epoch FROM pg_stat_get_db_stat_reset_time(oid)), pg_stat_get_db_tuples_inserted(oid),
                pg_stat_get_db_tuples_updated(oid), pg_stat_get_db_tuples_deleted(oid))
        END,
        (SELECT extract(epoch FROM min(CASE WHEN backend_xid IS NULL THEN now() - state_change ELSE '0' END))
            FROM others WHERE datid = oid AND usesysid IS NOT NULL AND application_name <> 'aforge')
    FROM pg_database WHERE datallowconn AND NOT datistemplate";

/// What belongs to an extension is made again by the extension.
const MEASURE: &str = "
    SELECT pg_database_size(current_database()), (
        SELECT (pg_identify_object(class, id, 0)).identity FROM (
            SELECT 'pg_class'::regclass, oid, relowner, relnamespace FROM pg_class WHERE relpersistence <> 't'
            UNION ALL SELECT 'pg_proc', oid, proowner, pronamespace FROM pg_proc
            UNION ALL SELECT 'pg_type', oid, typowner, typnamespace FROM pg_type WHERE typtype IN ('d', 'e', 'r')
            UNION ALL SELECT 'pg_namespace', oid, nspowner, oid FROM pg_namespace WHERE nspname <> 'public'
        ) AS objects (class, id, owner, schema)
        WHERE id >= 16384 AND current_setting('is_superuser') = 'off' AND NOT pg_has_role(owner, 'USAGE')
            AND schema IN (SELECT oid FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema')
            AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND deptype IN ('e', 'i', 'a'))
        ORDER BY id LIMIT 1
    )";

/// Rights on tables are kept in each database, so no survey of the server shows them.
const MAY_CHANGE_TABLES: &str = "
    SELECT FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'f') AND relpersistence <> 't'
        AND (has_table_privilege(oid, 'DELETE, TRUNCATE') OR has_any_column_privilege(oid, 'UPDATE'))
    LIMIT 1";

pub(crate) fn survey(login: &Login) -> Result<Survey, DatabaseError> {
    let mut survey = Survey::default();
    for row in query_any(login, login.database.as_deref().into_iter().chain(USUAL_DATABASES), SURVEY)? {
        survey.is_superuser = text(&row, 1) == Some("t");
        survey.major_version = number(&row, 2).unwrap_or_default();
        survey.seconds_up = number(&row, 3).unwrap_or_default();
        let is_owner = text(&row, 4) == Some("t");
        let seen = Seen {
            is_writable: is_owner,
            is_restorable: is_owner,
            server_mark: text(&row, 5).map(str::to_owned),
            own_mark: text(&row, 6).map(str::to_owned),
            seconds_quiet: number(&row, 7),
        };
        survey.databases.insert(text(&row, 0).unwrap_or_default().to_owned(), seen);
    }
    Ok(survey)
}

pub(crate) fn measure(login: &Login, name: &str) -> Result<Measured, DatabaseError> {
    let rows = query_any(login, [name], MEASURE)?;
    let row = rows.first().ok_or_else(|| DatabaseError::obstacle("the server did not give the database's size"))?;
    Ok(Measured { bytes: number(row, 0).unwrap_or(u64::MAX), foreign_object: text(row, 1).map(str::to_owned) })
}

/// Says whether the login was granted the right to destroy rows in a database that it does not own.
pub(crate) fn may_change_tables(login: &Login, name: &str) -> Result<bool, DatabaseError> {
    let closed = [
        SqlState::INVALID_CATALOG_NAME,
        SqlState::INSUFFICIENT_PRIVILEGE,
        SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
    ];
    match query(login, name, MAY_CHANGE_TABLES)? {
        Ok(rows) => Ok(!rows.is_empty()),
        Err(error) => Ok(!error.code().is_some_and(|code| closed.contains(code))),
    }
}

pub(crate) fn drop_database(login: &Login, name: &str) -> Result<(), DatabaseError> {
    let others = login.database.as_deref().into_iter().chain(USUAL_DATABASES).filter(|other| *other != name);
    query_any(login, others, &format!("DROP DATABASE \"{}\"", name.replace('"', "\"\""))).map(drop)
}

/// Returns a database from which `name` can be created.
pub(super) fn other_database<'a>(mut existing: impl Iterator<Item = &'a String>, name: &str) -> &'static str {
    let [usual, template] = USUAL_DATABASES;
    if name != usual && existing.any(|other| other == usual) { usual } else { template }
}

/// Runs `sql` in the first of the databases that exists.
fn query_any<'a>(
    login: &Login,
    databases: impl IntoIterator<Item = &'a str>,
    sql: &str,
) -> Result<Vec<SimpleQueryRow>, DatabaseError> {
    for database in databases {
        match query(login, database, sql)? {
            Ok(rows) => return Ok(rows),
            Err(error) if error.code() == Some(&SqlState::INVALID_CATALOG_NAME) => {}
            Err(error) => {
                let words = error.as_db_error().map(|error| error.message().to_owned());
                let cause = || std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
                return Err(DatabaseError::obstacle(words.unwrap_or_else(cause)));
            }
        }
    }
    Err(DatabaseError::obstacle("the database does not exist"))
}

fn query(
    login: &Login,
    database: &str,
    sql: &str,
) -> Result<Result<Vec<SimpleQueryRow>, tokio_postgres::Error>, DatabaseError> {
    let mut config = Config::new();
    config.host(super::host_of(&login.route)).port(port_of(&login.route).unwrap_or_default()).dbname(database);
    // A command may have put functions of the same names in the database's own schemas.
    config.application_name(APPLICATION).options("-c search_path=pg_catalog");
    if let Some(user) = &login.user {
        config.user(user);
    }
    if let Some(password) = &login.password {
        config.password(password);
    }
    let ask = async {
        let (client, connection) = config.connect(NoTls).await?;
        let asking = async move { client.simple_query(sql).await };
        // The connection ends, with a farewell to the server, once the client has been dropped.
        let (messages, _) = tokio::join!(asking, connection);
        let row = |message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None };
        Ok(messages?.into_iter().filter_map(row).collect())
    };
    // The caller's thread may be one of another runtime.
    let answered = std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
            runtime.block_on(async { tokio::time::timeout(QUERY_TIMEOUT, ask).await.ok() })
        });
        thread.join().ok().flatten()
    });
    answered.ok_or_else(|| DatabaseError::obstacle("the server does not answer"))
}

fn text(row: &SimpleQueryRow, column: usize) -> Option<&str> {
    row.try_get(column).ok().flatten()
}

fn number<T: FromStr>(row: &SimpleQueryRow, column: usize) -> Option<T> {
    text(row, column)?.parse().ok()
}
