//! Scripted models, and real ones.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Child;

use serde_json::{Value, json};

use crate::machine::{Done, Machine, lacks};
use crate::peers::{Listening, PYTHON};

pub(crate) const KEY: &str = "the-providers-own-key-0123456789";

/// The model `main`, and any others in the script, at `OPENAI_BASE_URL`.
pub(crate) struct Scripted<'a> {
    machine: &'a Machine,
    pub server: Listening,
}

pub(crate) fn says(text: &str) -> Value {
    json!({"text": text})
}

pub(crate) fn calls(tool: &str, arguments: Value) -> Value {
    json!({"calls": [[tool, arguments]]})
}

pub(crate) fn runs(command: &str) -> Value {
    calls("shell", json!({"command": command}))
}

/// A file that `scripts/models` has made.
pub(crate) fn real(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("AFORGE_TEST_CLIENTS").map(|folder| PathBuf::from(folder).join(name));
    let path = path.filter(|path| path.exists());
    path.is_none().then(|| lacks(&format!("{name}; see scripts/models")));
    path
}

/// Starts llama.cpp with a context of 4,096 tokens, and returns its address too.
pub(crate) fn llama(machine: &Machine, (server, weights): (&Path, &Path), flags: &[&str]) -> (Child, String) {
    let mut command = machine.command(server.to_str().unwrap());
    command.arg("-m").arg(weights).args(["--host", "127.0.0.1", "--port", "0", "-t", "1", "--temp", "0"]);
    let mut process = command.args(["-c", "4096", "-np", "1"]).args(flags).spawn().unwrap();
    let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.contains("listening on http")).unwrap();
    std::thread::spawn(move || lines.count());
    (process, line.split(' ').find(|word| word.starts_with("http")).unwrap().to_owned())
}

impl<'a> Scripted<'a> {
    pub(crate) fn start(machine: &'a Machine, script: Value) -> Self {
        machine.write("~/calls", "");
        let server = Listening::start(machine, PYTHON, include_str!("peers/model.py"), &script.to_string());
        machine.variables.borrow_mut().extend([
            ("OPENAI_BASE_URL", format!("{}/v1", server.url)),
            ("OPENAI_API_KEY", KEY.to_owned()),
            ("AFORGE_MODEL", "main".to_owned()),
        ]);
        Self { machine, server }
    }

    pub(crate) fn chat(&self, flags: &[&str], task: &str) -> Done {
        self.machine.aforge(&[&["chat", "-p", task], flags].concat())
    }

    pub(crate) fn requests(&self) -> Vec<Value> {
        self.machine.read("~/calls").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub(crate) fn models_asked(&self) -> Vec<Value> {
        self.requests().iter().map(|request| request["model"].clone()).collect()
    }

    /// The messages of the newest request, as one text.
    pub(crate) fn last_heard(&self) -> String {
        self.requests().pop().unwrap()["messages"].to_string()
    }

    /// The tools' results in the newest request.
    pub(crate) fn results(&self) -> Vec<String> {
        let messages = self.requests().pop().unwrap()["messages"].take();
        let results = messages.as_array().unwrap().iter().filter(|message| message["role"] == "tool");
        results.map(|message| message["content"].as_str().unwrap().to_owned()).collect()
    }

    /// What became of each call.
    pub(crate) fn fates(&self) -> Vec<&'static str> {
        let fate = |result: &String| ["held", "denied", "failed"].into_iter().find(|word| result.starts_with(word));
        self.results().iter().map(|result| fate(result).unwrap_or("ran")).collect()
    }
}
