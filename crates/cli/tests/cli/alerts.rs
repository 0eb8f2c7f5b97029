//! How a person hears of a hold, and how an agent hears of a late answer.

use std::process::Child;

use serde_json::{Value, json};

use crate::hooks::{NO_WAIT, ask, denial, shell_call, tool_call};
use crate::interactive::on_terminal;
use crate::machine::{Machine, eventually, lacks, on_one_sandbox};

/// A real session bus, with a notification server on it.
struct Desktop<'a> {
    machine: &'a Machine,
    processes: Vec<Child>,
}

impl<'a> Desktop<'a> {
    fn start(machine: &'a Machine) -> Option<Self> {
        if machine.shell("which dbus-daemon dbus-send && /usr/bin/python3 -c 'import dbus, gi'").status != 0 {
            lacks("D-Bus and its Python bindings");
            return None;
        }
        let address = format!("unix:path={}", machine.path("~/bus").display());
        let bus =
            machine.command("dbus-daemon").args(["--session", "--nofork", "--address", &address]).spawn().unwrap();
        let mut desktop = Self { machine, processes: vec![bus] };
        eventually("the bus is up", || machine.path("~/bus").exists());
        machine.variables.borrow_mut().push(("DBUS_SESSION_BUS_ADDRESS", address));
        let server = machine.command("/usr/bin/python3").args(["-c", include_str!("peers/desktop.py")]).spawn();
        desktop.processes.push(server.unwrap());
        desktop.entry(0);
        Some(desktop)
    }

    /// Waits for this line of the server's log.
    fn entry(&self, number: usize) -> Value {
        eventually("the desktop is called", || self.machine.read("~/desktop.log").matches('\n').count() > number);
        serde_json::from_str(self.machine.read("~/desktop.log").lines().nth(number).unwrap()).unwrap()
    }
}

impl Drop for Desktop<'_> {
    fn drop(&mut self) {
        for process in &mut self.processes {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }
}

#[test]
fn a_hold_is_answered_on_the_desktop_after_its_process_has_ended() {
    on_one_sandbox(|machine| {
        let Some(desktop) = Desktop::start(machine) else { return };
        let append = "echo '<b>&' >> ~/notes/a.md";
        machine.run(append).exits(75);
        let shown = desktop.entry(1);
        assert!(shown["body"].as_str().unwrap().starts_with("echo '&lt;b&gt;&amp;'"), "{shown}");
        assert_eq!(shown["actions"], json!(["deny", "Deny", "approve", "Approve"]));

        // A retry shows no second notification, and nobody but the server can press a button.
        let signal =
            "/org/freedesktop/Notifications org.freedesktop.Notifications.ActionInvoked uint32:1 string:approve";
        machine.shell(&format!("dbus-send --session --type=signal {signal} && sleep 1")).exits(0);
        machine.run(append).exits(75);
        machine.write("~/press", "approve");
        assert_eq!(desktop.entry(2), json!({"closed": 1}));
        assert!(machine.last_receipt("approve")["by"].as_str().unwrap().ends_with("on the desktop"));
        machine.run(append).exits(0);

        machine.run(&format!("echo {} >> ~/notes/a.md", "long ".repeat(60))).exits(75);
        assert_eq!(desktop.entry(3)["actions"], json!(["deny", "Deny"]));
        machine.write("~/press", "deny");
        assert_eq!(desktop.entry(4), json!({"closed": 2}));
        machine.last_receipt("deny");

        let ticket = machine.hold("rm ~/notes/a.md");
        desktop.entry(5);
        machine.approve(&ticket).exits(0);
        assert_eq!(desktop.entry(6), json!({"closed": 3}));
    });
}

#[test]
fn a_hold_rings_the_terminal_even_from_a_hook_that_has_none() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(NO_WAIT);
        machine.write("~/call", shell_call(machine, "claude", "npm publish").to_string());
        let rings = |script: &str| {
            machine.write("~/script", format!("unset AFORGE_BELL; {script}; true"));
            on_terminal(machine, "bash ~/script", &[]).out.matches('\x07').count()
        };
        assert_eq!(rings("aforge run -c ls; aforge run -c 'rm -rf /'"), 0);
        assert_eq!(rings("aforge run -c 'npm publish'"), 1);
        assert_eq!(rings("setsid -w aforge hook claude < ~/call &> /dev/null"), 1);
        machine.set_user_settings("channels.bell = false");
        assert_eq!(rings("aforge run -c 'npm publish'"), 0);
    });
}

#[test]
fn an_agent_is_told_once_of_a_late_answer() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(NO_WAIT);
        let command = |session: &str, command: &str| tool_call(machine, session, "Bash", json!({"command": command}));
        let news = |session: &str| {
            ask(machine, "claude", &command(session, "ls"))["hookSpecificOutput"]["additionalContext"].take()
        };
        denial("claude", &ask(machine, "claude", &command("night", "npm publish")));
        assert_eq!(news("night"), Value::Null);
        let ticket = machine.next_ticket();
        machine.aforge(&["approve", &ticket]).exits(0);
        assert_eq!(news("other"), Value::Null);
        assert!(news("night").as_str().unwrap().contains(&format!("approved ticket {ticket}, for `npm publish`")));
        assert_eq!(news("night"), Value::Null);

        denial("codex", &ask(machine, "codex", &command("day", "cargo publish")));
        machine.aforge(&["deny", &machine.next_ticket()]).exits(0);
        let mut returned = command("day", "ls");
        returned["tool_response"] = "README.md".into();
        machine.aforge_fed(&["hook", "codex", "--after"], returned.to_string().as_bytes()).says("has denied ticket");
    });
}
