//! A running `aforge serve`, and requests to it.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStderr};

use serde_json::{Value, json};

use crate::machine::Machine;

pub(crate) const OPERATOR: &str = "the-operators-token";

pub(crate) struct Served {
    pub url: String,
    /// Of the actor `agent`, in the FULL band.
    pub key: String,
    pub process: Child,
    _errors: BufReader<ChildStderr>,
}

pub(crate) fn new_key(machine: &Machine, name: &str, band: &str) -> String {
    machine.aforge(&["actors", "add", name, "--band", band]).exits(0).out.trim().to_owned()
}

impl Served {
    pub(crate) fn start(machine: &Machine, flags: &[&str]) -> Self {
        Self::with_key(machine, flags, new_key(machine, "agent", "full"))
    }

    pub(crate) fn with_key(machine: &Machine, flags: &[&str], key: String) -> Self {
        let mut command = machine.command("aforge");
        let mut process =
            command.args(["serve", "--port", "0"]).args(flags).env("OPERATOR_API_TOKEN", OPERATOR).spawn().unwrap();
        let (mut errors, mut line) = (BufReader::new(process.stderr.take().unwrap()), String::new());
        errors.read_line(&mut line).unwrap();
        let url = line.split(' ').find(|word| word.starts_with("http")).unwrap_or_else(|| panic!("{line}")).to_owned();
        Self { url, key, process, _errors: errors }
    }

    /// A GET if there is no body.
    pub(crate) fn send(&self, headers: &[(&str, &str)], path: &str, body: Option<&Value>) -> (u16, Value) {
        let client: ureq::Agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let request =
            ureq::http::Request::builder().method(body.map_or("GET", |_| "POST")).uri(format!("{}{path}", self.url));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let mut answer = client.run(request.body(body.map(Value::to_string).unwrap_or_default()).unwrap()).unwrap();
        (answer.status().as_u16(), answer.body_mut().read_json().unwrap_or_default())
    }

    /// With an empty key, as an anonymous caller.
    pub(crate) fn ask(&self, key: &str, path: &str, body: Option<&Value>) -> (u16, Value) {
        self.send(
            Some(("authorization", format!("Bearer {key}").as_str())).filter(|_| !key.is_empty()).as_slice(),
            path,
            body,
        )
    }

    #[track_caller]
    pub(crate) fn call_as(&self, key: &str, tool: &str, arguments: Value) -> Value {
        let (status, mut answer) = self.ask(key, &format!("/tools/{tool}"), Some(&arguments));
        assert_eq!(status, 200, "{tool}: {answer}");
        answer["result"].take()
    }

    #[track_caller]
    pub(crate) fn call(&self, tool: &str, arguments: Value) -> Value {
        self.call_as(&self.key, tool, arguments)
    }

    pub(crate) fn status_of(&self, key: &str, tool: &str, arguments: Value) -> u16 {
        self.ask(key, &format!("/tools/{tool}"), Some(&arguments)).0
    }

    #[track_caller]
    pub(crate) fn judge(&self, candidate: impl Into<Value>) -> Value {
        self.call("arif_judge", json!({"candidate": candidate.into()}))
    }

    #[track_caller]
    pub(crate) fn shell(&self, command: &str) -> Value {
        self.call("shell", json!({"command": command}))
    }

    pub(crate) fn answer(&self, key: &str, ticket: &Value, decision: &str) -> u16 {
        self.ask(key, "/human-expert/decision", Some(&json!({"ticketId": ticket, "decision": decision}))).0
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
