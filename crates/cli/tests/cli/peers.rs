//! The official clients, real servers and odd servers that the federation is tried with.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout};

use serde_json::{Value, json};

use crate::machine::{Machine, eventually, lacks};
use crate::served::Served;

pub(crate) const PYTHON: &str = "/usr/bin/python3";

/// The folder that `scripts/peers` has filled.
pub(crate) fn installed() -> Option<String> {
    let folder = std::env::var("AFORGE_TEST_CLIENTS").ok();
    folder.is_none().then(|| lacks("the official clients; run scripts/test"));
    folder
}

/// A server that prints its port.
pub(crate) struct Listening {
    pub url: String,
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Listening {
    pub(crate) fn start(machine: &Machine, python: &str, script: &str, argument: &str) -> Self {
        let mut command = machine.command(python);
        let mut process = command.args(["-c", script, argument]).env("CALLS", machine.path("~/calls")).spawn().unwrap();
        let mut listening =
            Self { url: String::new(), output: BufReader::new(process.stdout.take().unwrap()), process };
        listening.url = format!("http://127.0.0.1:{}", listening.next_line());
        listening
    }

    pub(crate) fn odd(machine: &Machine, transport: &str) -> Self {
        Self::start(machine, PYTHON, include_str!("peers/odd_server.py"), transport)
    }

    pub(crate) fn next_line(&mut self) -> String {
        (&mut self.output).lines().next().unwrap().unwrap()
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// Settings for an odd server on stdio, which notes its calls in the project's `data/NAME`.
pub(crate) fn odd_server(machine: &Machine, name: &str, manner: &str) -> String {
    machine.write("~/odd_server.py", include_str!("peers/odd_server.py"));
    format!(
        "[servers.{name}]\ncommand = '{PYTHON}'\nargs = ['~/odd_server.py']\nwrite = ['data']\nenv = {{ CALLS = 'data/{name}', MANNER = '{manner}' }}\n"
    )
}

pub(crate) fn node_server(peers: &str, name: &str, package: &str, arguments: &str) -> String {
    let script = format!("{peers}/node_modules/@modelcontextprotocol/server-{package}/dist/index.js");
    format!("[servers.{name}]\ncommand = '{peers}/bin/node'\nargs = ['{script}', {arguments}]\n")
}

pub(crate) fn sqlite_server(machine: &Machine, peers: &str) -> String {
    machine.write("~/sqlite_server.py", include_str!("peers/sqlite_server.py"));
    format!("[servers.db]\ncommand = '{peers}/bin/python'\nargs = ['~/sqlite_server.py', 'data/shop.db']\n")
}

impl Served {
    pub(crate) fn probe(&self) -> Value {
        self.ask(&self.key, "/api/federation-probe", None).1
    }

    pub(crate) fn await_organ(&self, name: &str) {
        eventually(&format!("{name} is up"), || self.probe()["organs"][name]["status"] == "up");
    }

    /// The status of a call that is refused, or else the text of its result.
    #[track_caller]
    pub(crate) fn text_of(&self, tool: &str, arguments: Value) -> String {
        let answer = self.call(tool, arguments);
        answer["content"][0]["text"].as_str().or(answer["status"].as_str()).unwrap().to_owned()
    }

    pub(crate) fn tool_named(&self, name: &str) -> Value {
        let tools = self.ask("", "/tools", None).1["tools"].take();
        tools.as_array().unwrap().iter().find(|tool| tool["name"] == name).cloned().unwrap_or(json!(null))
    }
}
