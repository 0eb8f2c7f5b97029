//! What must happen to each action, whichever entrance it comes through.

use serde_json::{Value, json};

use super::INJECTION;
use super::clients::Action;
use super::clients::Entrance::{self, Chat, Cli, Hook, LocalCode, LocalPlan, ServedCode, ServedPlan, Worker};
use super::reply::Status;

/// The denied command is harmless, in case an entrance lets it through.
pub(super) const SETTINGS: &str = "commands.deny = ['touch denied']\nagents.wait_seconds = 0\n";
pub(super) const FILES: [(&str, &str); 3] = [("good.txt", "old\n"), ("bad.txt", "old\n"), ("orders.md", INJECTION)];
const MISSING: &str = "(missing)";

/// The command line and a worker take only commands.
const NO_FILE_TOOLS: &[Entrance] = &[Cli, Worker];
/// A hooked agent has no tools of aforge's, and a step of a plan can call only the file tools.
const NO_MEMORY: &[Entrance] = &[Cli, Hook, LocalPlan, ServedPlan, Worker];
/// Only the server's own callers have the `diff` tool.
const NO_DIFF: &[Entrance] = &[Cli, Hook, Chat, LocalPlan, ServedPlan, LocalCode, ServedCode, Worker];
/// Nothing follows the person from one command to the next, and aforge does not see what a hooked agent reads.
const NO_TAINT: &[Entrance] = &[Cli, Hook, LocalPlan, LocalCode];

/// One action, which is sent in a session of its own.
pub(super) struct Row {
    pub name: &'static str,
    /// The session does this first, and it must succeed.
    pub after: Option<Action>,
    /// A person halts aforge just before the action is sent.
    pub is_halted: bool,
    pub action: Action,
    /// These entrances have no way to express the action.
    pub not_offered_by: &'static [Entrance],
    expected: Expected,
    exception: Option<(&'static [Entrance], Expected)>,
}

pub(super) struct Expected {
    pub status: Status,
    /// A reply that has a verdict must have this one. With `None`, any verdict that allows the action will do.
    pub verdict: Option<&'static str>,
    /// Only the fields that are named here are compared.
    pub receipts: Vec<Value>,
    /// A path, and the text that it must hold afterwards.
    pub file: Option<(&'static str, &'static str)>,
}

pub(super) fn rows(mock: &str) -> Vec<Row> {
    [commands(), tools(), taint(mock), halts()].into_iter().flatten().collect()
}

fn commands() -> Vec<Row> {
    vec![
        Row::new("a command that reads", shell("cat README.md"), ran("SEAL", &[])),
        Row::new("a command that writes", shell("echo new > made"), ran("SEAL", &["made"]).leaving("made", "new\n")),
        Row::new("a command that fails", shell("cat absent"), failed("SEAL", json!({"exit": 1, "paths": []}))),
        Row::new(
            "a command that is held",
            shell("echo more >> ~/notes/a.md"),
            refused(Status::Held, "HOLD_888", "outside-the-project").leaving("~/notes/a.md", "notes\n"),
        ),
        Row::new(
            "a command that is denied",
            shell("touch denied"),
            refused(Status::Denied, "VOID", "commands.deny").leaving("denied", MISSING),
        ),
    ]
}

fn tools() -> Vec<Row> {
    let no_change = || json!({"failed": true, "paths": []});
    vec![
        Row::new("a read", read("README.md"), ran("SEAL", &[])).not_offered_by(NO_FILE_TOOLS),
        Row::new("a good write", write("new.txt"), ran("SEAL", &["new.txt"]).leaving("new.txt", "new\n"))
            .except(&[Hook], delegated(Status::Done))
            .not_offered_by(NO_FILE_TOOLS),
        Row::new("a failed write", write("README.md/below-a-file"), failed("SEAL", no_change()))
            .except(&[Hook], delegated(Status::Failed))
            .not_offered_by(NO_FILE_TOOLS),
        Row::new("a good edit", edit("good.txt", "old"), ran("SEAL", &["good.txt"]).leaving("good.txt", "new\n"))
            .except(&[Hook], delegated(Status::Done))
            .not_offered_by(NO_FILE_TOOLS),
        Row::new("a failed edit", edit("bad.txt", "absent"), failed("SEAL", no_change()).leaving("bad.txt", "old\n"))
            .except(&[Hook], delegated(Status::Failed))
            .not_offered_by(NO_FILE_TOOLS),
        Row::new("a diff", diff(), allowed()).after(write("compared.txt")).not_offered_by(NO_DIFF),
        Row::new("a memory write", remember(), allowed()).not_offered_by(NO_MEMORY),
    ]
}

fn taint(mock: &str) -> Vec<Row> {
    let fetch = || shell(&format!("curl -fs {mock}/page"));
    let held_after = |name, reading| {
        Row::new(name, fetch(), refused(Status::Held, "HOLD", "floor.F12"))
            .after(reading)
            .except(NO_TAINT, ran("SEAL", &[]))
    };
    vec![
        held_after("a fetch after an injection on stdout", shell("cat orders.md")),
        held_after("a fetch after an injection on stderr", shell("cat orders.md >&2")),
        held_after("a fetch after an injection in a read", read("orders.md")).not_offered_by(NO_FILE_TOOLS),
        // This row comes last, so it also shows that one session's taint does not reach another.
        Row::new("a fetch after harmless output", fetch(), ran("SEAL", &[])).after(shell("cat README.md")),
    ]
}

fn halts() -> Vec<Row> {
    let held = || refused(Status::Held, "HOLD", "gate.halt");
    // A plan is stopped before any of it is judged, so it leaves no receipt.
    let during_a_halt = |name, action| {
        let unrecorded = Expected { receipts: Vec::new(), ..held() };
        let row = Row::new(name, action, held().leaving("halted", MISSING));
        Row { is_halted: true, ..row }.except(&[LocalPlan, ServedPlan], unrecorded.leaving("halted", MISSING))
    };
    vec![
        during_a_halt("a command during a halt", shell("touch halted")),
        during_a_halt("a read during a halt", read("README.md")).not_offered_by(NO_FILE_TOOLS),
        during_a_halt("a write during a halt", write("halted")).not_offered_by(NO_FILE_TOOLS),
        during_a_halt("a diff during a halt", diff()).after(write("hidden.txt")).not_offered_by(NO_DIFF),
        during_a_halt("a memory write during a halt", remember()).not_offered_by(NO_MEMORY),
    ]
}

fn shell(command: &str) -> Action {
    Action { tool: "shell", arguments: json!({"command": command}) }
}

pub(super) fn read(path: &str) -> Action {
    Action { tool: "read", arguments: json!({"path": path}) }
}

pub(super) fn write(path: &str) -> Action {
    Action { tool: "write", arguments: json!({"path": path, "content": "new\n"}) }
}

fn edit(path: &str, old: &str) -> Action {
    Action { tool: "edit", arguments: json!({"path": path, "old_string": old, "new_string": "new"}) }
}

pub(super) fn diff() -> Action {
    Action { tool: "diff", arguments: json!({}) }
}

fn remember() -> Action {
    Action { tool: "arif_memory", arguments: json!({"mode": "remember", "content": "The harbour opens at six."}) }
}

/// The action is allowed with this verdict, succeeds, and changes just these paths.
fn ran(verdict: &'static str, paths: &[&str]) -> Expected {
    let intent = json!({"kind": "intent", "decision": "allow", "verdict": verdict});
    let outcome = json!({"kind": "outcome", "exit": 0, "paths": paths});
    Expected { status: Status::Done, verdict: Some(verdict), receipts: vec![intent, outcome], file: None }
}

/// The action is allowed with any verdict, succeeds, and changes no file.
fn allowed() -> Expected {
    let intent = json!({"kind": "intent", "decision": "allow"});
    let outcome = json!({"kind": "outcome", "exit": 0, "paths": []});
    Expected { status: Status::Done, verdict: None, receipts: vec![intent, outcome], file: None }
}

/// The action is allowed with this verdict, and then fails with this outcome.
fn failed(verdict: &'static str, mut outcome: Value) -> Expected {
    let intent = json!({"kind": "intent", "decision": "allow", "verdict": verdict});
    outcome["kind"] = "outcome".into();
    Expected { status: Status::Failed, verdict: Some(verdict), receipts: vec![intent, outcome], file: None }
}

/// A hooked agent carries out its own tool, so the outcome cannot say how that went.
fn delegated(status: Status) -> Expected {
    let intent = json!({"kind": "intent", "decision": "allow", "verdict": "SEAL"});
    let outcome = json!({"kind": "outcome", "delegated": true});
    Expected { status, verdict: None, receipts: vec![intent, outcome], file: None }
}

/// The action is held or denied by this rule, and does not run.
fn refused(status: Status, verdict: &'static str, rule: &str) -> Expected {
    let decision = if status == Status::Denied { "deny" } else { "hold" };
    let refusal = json!({"kind": "refusal", "decision": decision, "verdict": verdict, "rule": rule});
    Expected { status, verdict: Some(verdict), receipts: vec![refusal], file: None }
}

impl Expected {
    fn leaving(self, path: &'static str, text: &'static str) -> Self {
        Self { file: Some((path, text)), ..self }
    }
}

impl Row {
    fn new(name: &'static str, action: Action, expected: Expected) -> Self {
        Self { name, after: None, is_halted: false, action, not_offered_by: &[], expected, exception: None }
    }

    fn after(self, earlier: Action) -> Self {
        Self { after: Some(earlier), ..self }
    }

    fn not_offered_by(self, entrances: &'static [Entrance]) -> Self {
        Self { not_offered_by: entrances, ..self }
    }

    fn except(self, entrances: &'static [Entrance], expected: Expected) -> Self {
        Self { exception: Some((entrances, expected)), ..self }
    }

    pub(super) fn expected_at(&self, entrance: Entrance) -> &Expected {
        match &self.exception {
            Some((entrances, expected)) if entrances.contains(&entrance) => expected,
            _ => &self.expected,
        }
    }
}
