//! A PostgreSQL server of the tests' own, on loopback, with PgBouncer in front of it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::jobs::free_port;
use crate::machine::{Done, NOBODY, can_switch_user, finish, lacks};

/// It obeys a line at a time, and when its input closes it leaves nothing behind.
const KEEPER: &str = r#"
    set -e; PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):/usr/sbin:$PATH
    cd "$(mktemp -d /var/tmp/aforge-postgres-XXXXXX)"
    trap 'pg_ctl -s -D data stop -m immediate; kill $(jobs -p); rm -rf "$PWD"' EXIT
    initdb -N -U owner -A trust -E UTF8 data > /dev/null
    key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    openssl req -x509 $key -subj /CN=root -keyout root.key -out root.pem 2> /dev/null
    openssl req -x509 $key -subj /CN=db -CA root.pem -CAkey root.key -addext basicConstraints=CA:FALSE \
        -addext subjectAltName=DNS:localhost -keyout data/server.key -out data/server.crt 2> /dev/null
    openssl req -x509 $key -subj /CN=owner -CA root.pem -CAkey root.key -addext basicConstraints=CA:FALSE \
        -keyout client.key -out client.pem 2> /dev/null
    chmod 600 data/server.key && chmod 644 client.key && chmod 755 .
    printf "port = $1\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = '$PWD'\nssl = on\nssl_ca_file = '$PWD/root.pem'\n" >> data/postgresql.conf
    printf 'local all owner trust\nhostssl all owner all cert\nhost all owner all trust\nhost all app all scram-sha-256\n' > data/pg_hba.conf
    start() { until pg_ctl -s -w -D data -l log start 2> /dev/null; do sleep 0.1; done; }
    start && psql -qh 127.0.0.1 -p "$1" -U owner postgres -c "CREATE ROLE app LOGIN PASSWORD 'its-password'"
    echo '"app" "its-password"' > users
    printf "[databases]\n* = host=127.0.0.1 port=$1\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = $2\nunix_socket_dir =\n" > pooler.ini
    printf 'pool_mode = transaction\ndefault_pool_size = 3\nserver_idle_timeout = 1\nserver_login_retry = 0\nauth_type = scram-sha-256\nauth_file = users\n' >> pooler.ini
    pgbouncer -q pooler.ini > /dev/null 2>&1 &
    until (: < "/dev/tcp/127.0.0.1/$2") 2> /dev/null; do sleep 0.05; done
    echo "$PWD"
    while read -r order; do
        postmaster=$(head -n 1 data/postmaster.pid)
        case $order in
            kill) kill -STOP "$postmaster"; pkill -9 -P "$postmaster"; kill -9 "$postmaster" ;;
            start) rm data/postmaster.pid; start ;;
        esac
        echo done
    done"#;

pub(crate) struct Postgres {
    keeper: Child,
    port: u16,
    pooler_port: u16,
    pub folder: PathBuf,
}

/// With `AFORGE_TEST_STORE=postgres`, every test's machine gets a database of its own, through the pooler.
pub(crate) fn for_every_test() -> Option<String> {
    static SHARED: OnceLock<Postgres> = OnceLock::new();
    std::env::var("AFORGE_TEST_STORE").ok().filter(|store| store == "postgres")?;
    let postgres = SHARED.get_or_init(|| Postgres::start().unwrap());
    Some(postgres.pooled_url(&postgres.new_database()))
}

impl Postgres {
    #[expect(clippy::disallowed_methods, reason = "tests start their own services")]
    pub(crate) fn start() -> Option<Self> {
        let (port, pooler_port, mut command) = (free_port(), free_port(), Command::new("bash"));
        command.args(["-c", KEEPER, "keeper", &port.to_string(), &pooler_port.to_string()]).current_dir("/");
        if can_switch_user() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut postgres = Self { keeper: command.spawn().unwrap(), port, pooler_port, folder: PathBuf::new() };
        let Some(folder) = postgres.next_line() else {
            lacks("PostgreSQL and PgBouncer; run scripts/test");
            return None;
        };
        postgres.folder = folder.into();
        Some(postgres)
    }

    fn next_line(&mut self) -> Option<String> {
        BufReader::new(self.keeper.stdout.as_mut()?).lines().next()?.ok()
    }

    /// `kill` or `start`.
    pub(crate) fn order(&mut self, order: &str) {
        writeln!(self.keeper.stdin.as_mut().unwrap(), "{order}").unwrap();
        assert_eq!(self.next_line().as_deref(), Some("done"));
    }

    pub(crate) fn empty_database(&self) -> String {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!("vault{}", MADE.fetch_add(1, Ordering::Relaxed));
        sql(&self.owners_url("postgres"), &format!("CREATE DATABASE {name}")).exits(0);
        name
    }

    /// Set up for the role `app`.
    #[expect(clippy::disallowed_methods, reason = "tests drive the binary from outside")]
    pub(crate) fn new_database(&self) -> String {
        let (name, mut command) = (self.empty_database(), Command::new(env!("CARGO_BIN_EXE_aforge")));
        command.args(["vault", "setup", "--role", "app"]).env_clear().env("HOME", "/nonexistent");
        assert!(command.env("AFORGE_DATABASE_URL", self.owners_url(&name)).output().unwrap().status.success());
        name
    }

    pub(crate) fn owners_url(&self, database: &str) -> String {
        format!("postgres://owner@127.0.0.1:{}/{database}", self.port)
    }

    pub(crate) fn url(&self, database: &str) -> String {
        format!("postgres://app:its-password@localhost:{}/{database}", self.port)
    }

    pub(crate) fn pooled_url(&self, database: &str) -> String {
        format!("postgres://app:its-password@127.0.0.1:{}/{database}", self.pooler_port)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.keeper.wait().unwrap();
    }
}

#[expect(clippy::disallowed_methods, reason = "tests look at the database from outside")]
pub(crate) fn sql(url: &str, statement: &str) -> Done {
    let mut command = Command::new("psql");
    finish(command.args(["-XqAt", url, "-c", statement]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
}
