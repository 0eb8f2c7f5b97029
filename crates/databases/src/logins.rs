//! Works out which of a server's databases are the project's, and how aforge might log in there.
//!
//! A restore runs code that a command may have put in the database, such as a function in a constraint. So the logins that
//! commands have themselves come first, and a password that is kept from them is used only if no other works.

use aforge_core::DatabaseLogin;
use aforge_inspect::{DatabaseAddress, ServerAddress, ServerKind, named_databases, settings_text};
use serde::{Deserialize, Serialize};

use crate::Databases;
use crate::listeners::{FoundServer, port_of};

/// A server, and what makes it the project's.
#[derive(Clone)]
pub(crate) struct Ownership {
    pub found: FoundServer,
    /// The user's settings name these databases on it.
    configured: Vec<ServerAddress>,
    /// The project's own files and variables name these.
    named: Vec<ServerAddress>,
    is_listed: bool,
}

/// One way to log in. What is serialized is remembered for the next time, and has no password.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Login {
    /// This is `localhost:PORT`, or the path of a socket.
    pub route: String,
    /// With none, it is the user's own name.
    pub user: Option<String>,
    pub database: Option<String>,
    #[serde(skip)]
    pub password: Option<String>,
    /// Whether the password is one that commands cannot read.
    #[serde(skip)]
    pub is_private: bool,
}

impl Ownership {
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.configured.iter().chain(&self.named).filter_map(|address| address.name.as_deref())
    }

    /// Says whether any database there is the project's.
    pub(crate) fn is_projects(&self) -> bool {
        self.names().next().is_some() || self.found.is_own_job || self.is_listed
    }

    /// All the databases of a job's server are the project's, and so are those of a listed one on which it names none.
    pub(crate) fn includes(&self, name: &str) -> bool {
        let is_same_or_for_tests = |own: &str| {
            name == own || name.strip_prefix("test_") == Some(own) || name.strip_suffix("_test") == Some(own)
        };
        self.found.is_own_job
            || self.names().any(is_same_or_for_tests)
            || (self.is_listed && self.names().next().is_none())
    }
}

impl Login {
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (&self.route, &self.user, &self.database) == (&other.route, &other.user, &other.database)
    }
}

impl Databases<'_> {
    pub(crate) fn ownership(&self, mut found: FoundServer) -> Ownership {
        let port = port_of(&found.server.service);
        let mut named = self.named_on_servers();
        let mut configured = self.setup.settings.named.clone();
        // A socket in a folder of the project's choosing may lead to the server that was found at a port.
        for socket in
            named.iter().chain(&configured).filter(|it| Some(it.port) == port).filter_map(ServerAddress::service)
        {
            let is_same = |other: FoundServer| other.server == found.server;
            if !found.routes.contains(&socket) && self.server_at(&socket).is_some_and(is_same) {
                found.routes.push(socket);
            }
        }
        for addresses in [&mut named, &mut configured] {
            addresses.retain(|address| {
                let is_here =
                    |service: String| found.routes.contains(&service) || (port.is_some() && port_of(&service) == port);
                address.kind == found.server.kind && address.service().is_some_and(is_here)
            });
        }
        let is_listed = port.is_some_and(|port| self.setup.lists(&format!("localhost:{port}")));
        Ownership { found, configured, named, is_listed }
    }

    /// Returns the kind of server that the settings expect at `service`.
    pub(crate) fn kind_named_at(&self, service: &str) -> Option<ServerKind> {
        let mut named = self.setup.settings.named.iter().cloned().chain(self.named_on_servers());
        named.find(|address| address.service().as_deref() == Some(service)).map(|address| address.kind)
    }

    fn named_on_servers(&self) -> Vec<ServerAddress> {
        let on_server = |address| if let DatabaseAddress::Server(server) = address { Some(server) } else { None };
        named_databases(self.host_env).into_iter().filter_map(|named| on_server(named.address)).collect()
    }

    /// Returns the logins to try, in order. `hints` are those that commands have named.
    pub(crate) fn logins(&self, owner: &Ownership, hints: &[DatabaseLogin]) -> Vec<Login> {
        let FoundServer { server, routes, is_sandboxed, .. } = &owner.found;
        let of_address = |address: &ServerAddress, is_private: bool| Login {
            user: address.user.clone(),
            database: address.name.clone(),
            password: address.password.clone(),
            is_private: is_private && address.password.is_some(),
            ..Login::default()
        };
        let mut logins: Vec<Login> = owner.named.iter().map(|address| of_address(address, false)).collect();
        logins.extend(owner.configured.iter().map(|address| of_address(address, true)));
        for DatabaseLogin { user, database } in hints.iter().cloned() {
            logins.push(Login { user, database, ..Login::default() });
        }
        let usual_users = match server.kind {
            ServerKind::Postgres => [self.host_env.env.get("PGUSER").cloned(), Some("postgres".to_owned())],
            ServerKind::Mysql => [None, Some("root".to_owned())],
        };
        logins.extend(usual_users.map(|user| Login { user, ..Login::default() }));
        let stored = self.with_stored_passwords(&logins, &owner.found);
        logins.extend(stored);
        logins.retain(|login| !(login.is_private && *is_sandboxed));
        logins.sort_by_key(|login| login.is_private);

        let mut all = Vec::new();
        for login in logins {
            for route in routes {
                let login = Login { route: route.clone(), ..login.clone() };
                if !all.contains(&login) {
                    all.push(login);
                }
            }
        }
        all
    }

    /// Returns the logins that have a password in the user's variables, `.pgpass` or `.my.cnf`.
    fn with_stored_passwords(&self, logins: &[Login], found: &FoundServer) -> Vec<Login> {
        let (variable, file) = match found.server.kind {
            ServerKind::Postgres => ("PGPASSWORD", ".pgpass"),
            ServerKind::Mysql => ("MYSQL_PWD", ".my.cnf"),
        };
        let mut stored = Vec::new();
        if let Some(password) = self.host_env.env.get(variable) {
            let lacking = logins.iter().filter(|login| login.password.is_none());
            stored.extend(lacking.map(|login| Login { password: Some(password.clone()), ..login.clone() }));
        }
        let text = settings_text(&self.host_env.home.join(file)).unwrap_or_default();
        match found.server.kind {
            ServerKind::Postgres => stored.extend(in_pgpass(&text, port_of(&found.server.service), logins)),
            ServerKind::Mysql => stored.extend(in_my_cnf(&text)),
        }
        stored.into_iter().map(|login| Login { is_private: true, ..login }).collect()
    }
}

/// A line is `host:port:database:user:password`, in which `*` matches anything and a backslash escapes.
fn in_pgpass(text: &str, port: Option<u16>, logins: &[Login]) -> Vec<Login> {
    let mut found = Vec::new();
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        let escaped = line.replace("\\\\", "\0").replace("\\:", "\n");
        let fields: Vec<String> =
            escaped.split(':').map(|field| field.replace('\0', "\\").replace('\n', ":")).collect();
        let [host, its_port, database, user, password, ..] = fields.as_slice() else { continue };
        let is_here = host == "*" || aforge_core::is_loopback(host);
        if !is_here || (its_port != "*" && its_port.parse().ok() != port) {
            continue;
        }
        let or_else =
            |field: &String, usual: &Option<String>| if field == "*" { usual.clone() } else { Some(field.clone()) };
        found.extend(logins.iter().map(|login| Login {
            user: or_else(user, &login.user),
            database: or_else(database, &login.database),
            password: Some(password.clone()),
            ..Login::default()
        }));
    }
    found
}

fn in_my_cnf(text: &str) -> Option<Login> {
    let (mut login, mut is_for_clients) = (Login::default(), false);
    for line in text.lines().map(str::trim) {
        if line.starts_with('[') {
            is_for_clients = ["[client]", "[mysql]"].contains(&line);
        }
        let Some((key, value)) = line.split_once('=').filter(|_| is_for_clients) else { continue };
        let value = Some(value.trim().trim_matches(['"', '\'']).to_owned());
        match key.trim() {
            "user" => login.user = value,
            "password" => login.password = value,
            // The password is for another machine.
            "host" if !value.is_some_and(|host| aforge_core::is_loopback(&host)) => return None,
            _ => {}
        }
    }
    login.password.is_some().then_some(login)
}
