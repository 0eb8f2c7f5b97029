//! An MCP client on standard input and output.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::machine::Machine;

/// A connection to `aforge mcp`. Dropping it closes the server's input and waits for the server to end.
pub(super) struct McpStdio {
    process: Child,
    output: BufReader<ChildStdout>,
    last_id: u64,
}

impl McpStdio {
    pub(super) fn start(machine: &Machine) -> Self {
        let mut process = machine.command("aforge").arg("mcp").stdin(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let mut client = Self { process, output, last_id: 0 };
        let about = json!({"name": "test", "version": "1"});
        client.ask("initialize", json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": about}));
        client
    }

    /// Sends a request, and does not wait for its result.
    pub(super) fn begin(&mut self, method: &str, params: Value) {
        self.last_id += 1;
        let request = json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params});
        writeln!(self.process.stdin.as_mut().unwrap(), "{request}").unwrap();
    }

    pub(super) fn ask(&mut self, method: &str, params: Value) -> Value {
        self.begin(method, params);
        loop {
            let line = (&mut self.output).lines().next().unwrap().unwrap();
            let mut message: Value = serde_json::from_str(&line).unwrap();
            if message["id"] == self.last_id {
                return message["result"].take();
            }
        }
    }
}

impl Drop for McpStdio {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        self.process.wait().unwrap();
    }
}
