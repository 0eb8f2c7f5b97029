//! A client for each entrance. Each takes the same action, and reduces what it is told to the same reply.

use serde_json::{Value, json};

use super::mcp::McpStdio;
use super::reply::{Reply, Status};
use crate::machine::{Machine, eventually};
use crate::nats::{Nats, Running};
use crate::peers::{Listening, PYTHON};
use crate::plans::{run_plan, write_plan};
use crate::scripted::{Scripted, calls, says};
use crate::served::{Served, new_key};
use crate::team::member;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Entrance {
    Cli,
    Hook,
    McpStdio,
    McpHttp,
    Http,
    A2a,
    Chat,
    LocalPlan,
    ServedPlan,
    LocalCode,
    ServedCode,
    Worker,
}

/// An action, written as a call of one of the server's tools.
pub(super) struct Action {
    pub tool: &'static str,
    pub arguments: Value,
}

/// The processes that one entrance needs.
pub(super) struct Setup<'a> {
    pub entrance: Entrance,
    /// This machine has the policy and the ledger.
    pub machine: &'a Machine,
    /// A web server on loopback, for outward actions to reach.
    pub mock: Listening,
    worker: Option<Worker>,
    served: Option<Served>,
}

struct Worker {
    _process: Running,
    _nats: Nats,
    machine: Machine,
}

/// One session at one entrance.
pub(super) struct Client<'a> {
    setup: &'a Setup<'a>,
    name: String,
    key: String,
    stdio: Option<McpStdio>,
    sent: usize,
    held_task: Option<Value>,
}

impl Entrance {
    pub(super) const ALL: [Self; 12] = [
        Self::Cli,
        Self::Hook,
        Self::McpStdio,
        Self::McpHttp,
        Self::Http,
        Self::A2a,
        Self::Chat,
        Self::LocalPlan,
        Self::ServedPlan,
        Self::LocalCode,
        Self::ServedCode,
        Self::Worker,
    ];

    fn needs_server(self) -> bool {
        matches!(self, Self::McpHttp | Self::Http | Self::A2a | Self::ServedPlan | Self::ServedCode | Self::Worker)
    }
}

impl<'a> Setup<'a> {
    /// Returns `None` if the entrance needs NATS and there is none.
    pub(super) fn start(machine: &'a Machine, entrance: Entrance) -> Option<Self> {
        let nats = if entrance == Entrance::Worker { Some(Nats::start()?) } else { None };
        if let Some(nats) = &nats {
            nats.lend_to(machine);
        }
        let served = entrance.needs_server().then(|| Served::start(machine, &[]));
        let worker = nats.map(|nats| Worker::start(machine, served.as_ref().unwrap(), nats));
        let mock = Listening::start(machine, PYTHON, include_str!("../peers/model.py"), "{}");
        Some(Self { entrance, machine, mock, worker, served })
    }

    /// Returns the machine whose files the actions read and change.
    pub(super) fn workplace(&self) -> &Machine {
        self.worker.as_ref().map_or(self.machine, |worker| &worker.machine)
    }
}

impl Worker {
    fn start(server: &Machine, served: &Served, nats: Nats) -> Self {
        let machine = member(server, &[served], "worker", "limited-mutate");
        nats.lend_to(&machine);
        let script = "exec aforge worker --label build 2> ~/said";
        let process = Running(machine.command("bash").args(["-c", script]).spawn().unwrap());
        eventually("the worker is ready", || machine.read("~/said").contains("working"));
        Self { _process: process, _nats: nats, machine }
    }
}

impl<'a> Client<'a> {
    /// Taint follows a key or a connection, so each client has its own.
    pub(super) fn new(setup: &'a Setup<'a>, name: &str) -> Self {
        let key = if setup.entrance.needs_server() { new_key(setup.machine, name, "full") } else { String::new() };
        let stdio = (setup.entrance == Entrance::McpStdio).then(|| McpStdio::start(setup.machine));
        Self { setup, name: name.to_owned(), key, stdio, sent: 0, held_task: None }
    }

    pub(super) fn send(&mut self, action: &Action) -> Reply {
        let machine = self.setup.machine;
        self.sent += 1;
        match self.setup.entrance {
            Entrance::Cli => Reply::of_exit(&machine.run(action.arguments["command"].as_str().unwrap())),
            Entrance::Hook => self.through_hook(action),
            Entrance::McpStdio => Reply::of_mcp(&self.stdio.as_mut().unwrap().ask("tools/call", action.as_mcp())),
            Entrance::McpHttp => Reply::of_mcp(&self.rpc("/mcp", "tools/call", action.as_mcp())),
            Entrance::Http => Reply::of_tool(&self.post(action.tool, &action.arguments)),
            Entrance::A2a => self.through_a2a(action),
            Entrance::Chat => self.through_chat(action),
            Entrance::LocalPlan => {
                write_plan(machine, json!([action.as_step()]));
                Reply::of_exit(&run_plan(machine, &["--keep"]))
            }
            Entrance::ServedPlan => {
                let plan = json!({"manifest": {"step": [action.as_step()]}, "keep": true});
                Reply { verdict: None, ..Reply::of_tool(&self.post("arif_forge", &plan)) }
            }
            Entrance::LocalCode => {
                Reply::of_script(&machine.aforge(&["code", "--json", "-c", &action.as_script()]).json_lines()[0])
            }
            Entrance::ServedCode => {
                let answer = self.post("arif_forge", &json!({"mode": "code", "manifest": action.as_script()}));
                Reply::of_script(answer.get("result").unwrap_or(&answer))
            }
            Entrance::Worker => {
                Reply::of_tool(&self.post("shell", &json!({"command": action.arguments["command"], "on": "build"})))
            }
        }
    }

    /// A held A2A task goes on by itself once it can, and its receipts would then be taken for a later action's.
    pub(super) fn cancel_held_task(&mut self) {
        if let Some(id) = self.held_task.take() {
            self.rpc("/a2a", "CancelTask", json!({"id": id}));
        }
    }

    fn post(&self, tool: &str, arguments: &Value) -> Value {
        let served = self.setup.served.as_ref().unwrap();
        match served.ask(&self.key, &format!("/tools/{tool}"), Some(arguments)) {
            (200, mut answer) => answer["result"].take(),
            (_, error) => json!({"status": "failed", "error": error}),
        }
    }

    fn rpc(&self, path: &str, method: &str, params: Value) -> Value {
        let authorization = format!("Bearer {}", self.key);
        let headers = [
            ("authorization", authorization.as_str()),
            ("accept", "application/json, text/event-stream"),
            ("content-type", "application/json"),
            ("a2a-version", "1.0"),
        ];
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let (_, mut answer) = self.setup.served.as_ref().unwrap().send(&headers, path, Some(&request));
        assert!(answer["result"].is_object(), "{method}: {answer}");
        answer["result"].take()
    }

    /// Does as Claude Code does: asks the hook, and then runs the command that it gives back, or its own tool.
    fn through_hook(&self, action: &Action) -> Reply {
        let machine = self.setup.machine;
        let mut input = action.arguments.clone();
        if let Some(path) = input.as_object_mut().unwrap().remove("path") {
            input["file_path"] = json!(machine.path(path.as_str().unwrap()));
        }
        let tool = json!({"shell": "Bash", "read": "Read", "write": "Write", "edit": "Edit"})[action.tool].take();
        let call = json!({"session_id": self.name, "cwd": machine.project, "tool_name": tool, "tool_input": input});
        let asked = machine.aforge_fed(&["hook", "claude"], call.to_string().as_bytes()).exits(0);
        let answer = asked.json_lines().pop().unwrap_or_default()["hookSpecificOutput"].take();
        if let Some(command) = answer["updatedInput"]["command"].as_str() {
            return Reply::of_exit(&machine.shell(command));
        }
        if answer["permissionDecision"] == "deny" {
            return Reply::of_words(answer["permissionDecisionReason"].as_str().unwrap().trim_start_matches("aforge "));
        }
        let status = if action.carry_out(machine) { Status::Done } else { Status::Failed };
        machine.aforge_fed(&["hook", "claude", "--after"], call.to_string().as_bytes()).exits(0);
        Reply { status, verdict: None, text: asked.out }
    }

    fn through_a2a(&mut self, action: &Action) -> Reply {
        let part = json!({"data": {"tool": action.tool, "arguments": action.arguments}});
        let message = json!({"messageId": self.sent.to_string(), "role": "ROLE_USER", "parts": [part]});
        let task = self.rpc("/a2a", "SendMessage", json!({"message": message}))["task"].take();
        let status = match task["status"]["state"].as_str().unwrap() {
            "TASK_STATE_COMPLETED" => Status::Done,
            "TASK_STATE_FAILED" => Status::Failed,
            "TASK_STATE_AUTH_REQUIRED" => Status::Held,
            "TASK_STATE_REJECTED" => Status::Denied,
            _ => panic!("the task has not ended: {task}"),
        };
        if status == Status::Held {
            self.held_task = Some(task["id"].clone());
        }
        let parts = [&task["artifacts"][0]["parts"], &task["status"]["message"]["parts"]];
        match parts.into_iter().filter_map(Value::as_array).flatten().find_map(|part| part.get("data")) {
            // A hold with no ticket cannot be waited out, so its task is rejected, and only the data says why.
            Some(answer) if status == Status::Denied => Reply::of_tool(answer),
            Some(answer) => Reply { status, ..Reply::of_tool(answer) },
            None => Reply { status, verdict: None, text: task.to_string() },
        }
    }

    /// A session's later actions continue the conversation that its first one began.
    fn through_chat(&self, action: &Action) -> Reply {
        let steps = [calls(action.tool, action.arguments.clone()), says("That is all.")];
        let model = Scripted::start(self.setup.machine, json!({"main": steps}));
        let done = model.chat(if self.sent > 1 { &["-c"] } else { &[] }, "Do the next thing.");
        if model.requests().len() < 2 {
            return Reply::of_exit(&done);
        }
        Reply::of_words(&model.results().pop().unwrap())
    }
}

impl Action {
    fn as_mcp(&self) -> Value {
        json!({"name": self.tool, "arguments": self.arguments})
    }

    fn as_step(&self) -> Value {
        match self.tool {
            "shell" => json!({"name": "only", "run": self.arguments["command"]}),
            tool => json!({"name": "only", "tool": tool, "arguments": self.arguments}),
        }
    }

    /// The script prints none of the tool's output, so any taint comes from the inner call itself.
    fn as_script(&self) -> String {
        format!(
            "import json\nanswer = tool('{}', {})\n\
             print(json.dumps({{name: answer.get(name) for name in ['status', 'verdict', 'exit_code', 'error']}}))",
            self.tool, self.arguments
        )
    }

    /// Carries out a file tool as a hooked agent would, and says whether that worked.
    fn carry_out(&self, machine: &Machine) -> bool {
        let argument = |name: &str| self.arguments[name].as_str().unwrap();
        let path = machine.path(argument("path"));
        match self.tool {
            "write" => std::fs::write(path, argument("content")).is_ok(),
            "edit" => {
                let text = machine.read(argument("path"));
                let edited = text.replace(argument("old_string"), argument("new_string"));
                edited != text && std::fs::write(path, edited).is_ok()
            }
            _ => path.is_file(),
        }
    }
}
