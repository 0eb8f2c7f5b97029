//! Undo of development databases, on real servers that the user has started outside the sandbox.

mod mariadb;
mod orms;
mod postgres;
mod safety;
mod sqlite;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use crate::jobs::free_port;
use crate::machine::{Done, Machine, eventually, lacks};

/// Each serves until its input closes. Both have an administrator, and a user `app` whose database `shop` has two rows.
const POSTGRES: &str = r#"
    set -e; cd; PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH
    initdb -N -U admin -A scram-sha-256 -E UTF8 --pwfile <(echo admins-password) pg > /dev/null
    trap 'pg_ctl -s -D pg stop -m immediate' EXIT
    pg_ctl -s -w -D pg -l pg/log -o "-p $1 -k '' -h 127.0.0.1 -c fsync=off -c autovacuum=off" start
    psql -Xq "postgres://admin:admins-password@127.0.0.1:$1/postgres" \
        -c "CREATE ROLE app LOGIN CREATEDB PASSWORD 'apps-password'" -c 'CREATE DATABASE shop OWNER app'
    echo ready; cat"#;
const MARIADB: &str = r#"
    set -e; cd; PATH=/usr/sbin:$PATH; small="--innodb-log-file-size=4M --innodb-buffer-pool-size=16M --tmpdir=$HOME"
    mariadb-install-db --no-defaults --datadir=$HOME/my --skip-test-db --auth-root-authentication-method=normal $small > /dev/null
    mariadbd --no-defaults --datadir=$HOME/my --port=$1 --bind-address=127.0.0.1 --socket=$HOME/my/s $small 2> my/log &
    trap 'kill -9 $!' EXIT
    until mariadb-admin --no-defaults -S my/s -u root ping &> /dev/null; do kill -0 $!; sleep 0.1; done
    mariadb --no-defaults -S my/s -u root -e "
        CREATE DATABASE shop; CREATE USER app IDENTIFIED BY 'apps-password'; GRANT ALL ON shop.* TO app;
        CREATE USER admin IDENTIFIED BY 'admins-password'; GRANT ALL ON *.* TO admin WITH GRANT OPTION;
        DROP USER root@'127.0.0.1', root@'::1', root@localhost"
    echo ready; cat"#;
const SAMPLE: &str =
    "CREATE TABLE customer (id int PRIMARY KEY, name text); INSERT INTO customer VALUES (1, 'a'), (2, 'b')";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Postgres,
    Mariadb,
}

/// The user's own server. The project's `.env` names `shop` on it.
struct DevServer<'a> {
    machine: &'a Machine,
    kind: Kind,
    port: u16,
    keeper: Child,
}

/// A client that stays connected, as a dev server or a database browser does.
struct OpenClient(Child);

/// On each tier, as an ordinary user, since PostgreSQL will not run as root.
fn on_both_tiers(test: impl Fn(&Machine)) {
    for tier in ["bubblewrap", "landlock"] {
        let machine = Machine::ordinary(tier);
        if machine.aforge(&["check", "-c", "true"]).status == 0 {
            test(&machine);
        } else {
            lacks(&format!("the {tier} sandbox"));
        }
    }
}

/// Returns the sizes of the files that the project's history keeps beside its index.
fn kept_files(machine: &Machine) -> Vec<String> {
    let found = machine.shell("find ~/.local/state/aforge/snapshots -mindepth 2 -type f -size +0 -not -path \"*transcripts*\" -printf '%s\\n'");
    found.exits(0).out.lines().map(str::to_owned).collect()
}

impl<'a> DevServer<'a> {
    fn start(machine: &'a Machine, kind: Kind) -> Option<Self> {
        let (port, script) = (free_port(), if kind == Kind::Postgres { POSTGRES } else { MARIADB });
        let mut keeper = machine.command("bash");
        keeper.args(["-c", script, "keeper", &port.to_string()]).stdin(Stdio::piped()).stderr(Stdio::inherit());
        let mut server = Self { machine, kind, port, keeper: keeper.spawn().unwrap() };
        if BufReader::new(server.keeper.stdout.as_mut().unwrap()).lines().next().is_none() {
            lacks("PostgreSQL or MariaDB; run scripts/test");
            return None;
        }
        server.sql(SAMPLE);
        server.name_in_project("app");
        Some(server)
    }

    /// Starts a server whose port the user's settings list.
    fn listed(machine: &'a Machine, kind: Kind) -> Option<Self> {
        let server = Self::start(machine, kind)?;
        machine.set_user_settings(&format!("network.hosts = ['localhost:{}']", server.port));
        Some(server)
    }

    fn name_in_project(&self, user: &str) {
        self.machine.write(".env", format!("DATABASE_URL={}\n", self.url(user, "shop")));
    }

    fn url(&self, user: &str, database: &str) -> String {
        let scheme = if self.kind == Kind::Postgres { "postgres" } else { "mysql" };
        format!("{scheme}://{user}:{user}s-password@127.0.0.1:{}/{database}", self.port)
    }

    /// Returns the words that start a client, which reads statements from its input.
    fn client(&self, user: &str, database: &str) -> String {
        match self.kind {
            Kind::Postgres => format!("psql -XqAt -v ON_ERROR_STOP=1 {}", self.url(user, database)),
            Kind::Mariadb => {
                format!("mariadb -Nn -h 127.0.0.1 -P {} -u {user} -p{user}s-password {database}", self.port)
            }
        }
    }

    fn command(&self, user: &str, database: &str, statements: &str) -> String {
        let flag = if self.kind == Kind::Postgres { "-c" } else { "-e" };
        format!("{} {flag} '{}'", self.client(user, database), statements.replace('\'', r"'\''"))
    }

    /// Runs statements outside aforge, and returns their rows.
    #[track_caller]
    fn sql_as(&self, user: &str, database: &str, statements: &str) -> String {
        self.machine.shell(&self.command(user, database, statements)).exits(0).out.trim().to_owned()
    }

    #[track_caller]
    fn sql(&self, statements: &str) -> String {
        self.sql_as("app", "shop", statements)
    }

    #[track_caller]
    fn customers(&self) -> String {
        self.sql("SELECT name FROM customer ORDER BY id").replace('\n', " ")
    }

    /// Runs statements through aforge, which can read them.
    fn run(&self, statements: &str) -> Done {
        self.machine.run(&self.command("app", "shop", statements))
    }

    /// Runs statements through aforge as a test would, from code that it cannot read.
    fn run_unseen(&self, statements: &str) -> Done {
        self.machine.run_unseen(&self.command("app", "shop", statements))
    }

    /// Returns all that `shop` holds, as the server's own program writes it.
    fn dump(&self) -> String {
        let dump = match self.kind {
            Kind::Postgres => format!("pg_dump --create {} | grep -v 'restrict '", self.url("admin", "shop")),
            Kind::Mariadb => {
                format!(
                    "mariadb-dump -h 127.0.0.1 -P {} -u admin -padmins-password -RE --skip-comments shop",
                    self.port
                )
            }
        };
        self.machine.shell(&format!("set -o pipefail; {dump}")).exits(0).out
    }

    /// Fails with the lines that differ, unless `shop` holds what `wanted` does.
    #[track_caller]
    fn assert_holds(&self, wanted: &str) {
        let differences = similar::TextDiff::from_lines(wanted, self.dump()).unified_diff().to_string();
        assert!(differences.is_empty(), "{differences}");
    }

    fn connect(&self, statements: &str) -> OpenClient {
        let mut client = OpenClient::start(self.machine, &self.client("app", "shop"));
        client.ask(&format!("{statements}; SELECT 1"));
        client
    }

    fn wait_for_a_blocked_client(&self) {
        let blocked = match self.kind {
            Kind::Postgres => "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'",
            Kind::Mariadb => "SELECT count(*) FROM information_schema.processlist WHERE state LIKE '%lock'",
        };
        eventually("a client waits for the lock", || self.sql_as("admin", "shop", blocked) != "0");
    }
}

impl Drop for DevServer<'_> {
    fn drop(&mut self) {
        self.keeper.wait().unwrap();
    }
}

impl OpenClient {
    fn start(machine: &Machine, words: &str) -> Self {
        let mut command = machine.command("bash");
        Self(command.args(["-c", &format!("exec {words} 2>&1")]).stdin(Stdio::piped()).spawn().unwrap())
    }

    /// Returns the first line of the answer.
    fn ask(&mut self, statements: &str) -> String {
        writeln!(self.0.stdin.as_mut().unwrap(), "{statements};").unwrap();
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }
}

impl Drop for OpenClient {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}
