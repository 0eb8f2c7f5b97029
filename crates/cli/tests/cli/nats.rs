//! A NATS server of the tests' own, on loopback, and a client that speaks its text protocol.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::jobs::free_port;
use crate::machine::{Machine, eventually, lacks};

const PASSWORD: &str = "the-buses-password";

/// Ends its process when it is dropped.
pub(crate) struct Running(pub Child);

pub(crate) struct Nats {
    server: Option<Running>,
    port: u16,
    folder: tempfile::TempDir,
}

pub(crate) struct Client(BufReader<TcpStream>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

impl Nats {
    pub(crate) fn start() -> Option<Self> {
        let mut nats = Self { server: None, port: free_port(), folder: tempfile::tempdir().unwrap() };
        nats.revive();
        nats.server.is_none().then(|| lacks("nats-server; run scripts/test"));
        nats.server.is_some().then_some(nats)
    }

    pub(crate) fn kill(&mut self) {
        self.server = None;
    }

    #[expect(clippy::disallowed_methods, reason = "tests start their own services")]
    pub(crate) fn revive(&mut self) {
        let (mut command, port) = (Command::new("nats-server"), self.port.to_string());
        command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap())).stderr(Stdio::null());
        command.args(["-js", "-a", "127.0.0.1", "-p", &port, "--user", "fleet", "--pass", PASSWORD, "-sd"]);
        self.server = command.arg(self.folder.path()).spawn().ok().map(Running);
        eventually("NATS listens", || self.server.is_none() || TcpStream::connect(("127.0.0.1", self.port)).is_ok());
    }

    pub(crate) fn lend_to(&self, machine: &Machine) {
        let url = format!("nats://fleet:{PASSWORD}@127.0.0.1:{}", self.port);
        machine.variables.borrow_mut().push(("AFORGE_NATS_URL", url));
    }

    pub(crate) fn subscribe(&self, subject: &str) -> Client {
        let mut client = Client(BufReader::new(TcpStream::connect(("127.0.0.1", self.port)).unwrap()));
        client.0.get_ref().set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        let hello = serde_json::json!({"verbose": false, "user": "fleet", "pass": PASSWORD});
        write!(client.0.get_mut(), "CONNECT {hello}\r\nSUB {subject} 1\r\nPING\r\n").unwrap();
        while !client.line().starts_with("PONG") {}
        client
    }
}

impl Client {
    fn line(&mut self) -> String {
        let line = (&mut self.0).lines().next().unwrap().unwrap();
        line.starts_with("PING").then(|| write!(self.0.get_mut(), "PONG\r\n").unwrap());
        line
    }

    /// The next message whose JSON passes the test, with its subject.
    pub(crate) fn next(&mut self, is_wanted: impl Fn(&Value) -> bool) -> (String, Value) {
        let mut subject = String::new();
        loop {
            match self.line() {
                line if line.contains("MSG ") && !line.starts_with('{') => {
                    subject = line.split(' ').nth(1).unwrap().to_owned()
                }
                line => match serde_json::from_str(&line) {
                    Ok(message) if is_wanted(&message) => return (subject, message),
                    _ => {}
                },
            }
        }
    }

    pub(crate) fn publish(&mut self, subject: &str, message: &Value) {
        write!(self.0.get_mut(), "PUB {subject} {}\r\n{message}\r\n", message.to_string().len()).unwrap();
    }
}
