//! `aforge chat` on a pseudo-terminal.

use serde_json::json;

use crate::interactive::on_terminal;
use crate::machine::{eventually, on_one_sandbox};
use crate::scripted::{Scripted, calls, runs, says};

/// The editor turns on bracketed paste each time that it starts to read.
const PROMPT: &str = "\x1b[?2004h";

#[test]
fn a_person_edits_undoes_and_answers_holds() {
    on_one_sandbox(|machine| {
        let steps = [
            calls("write", json!({"path": "README.md", "content": "rewritten\n"})),
            says("It is **done** now."),
            runs("echo no >> ~/notes/a.md"),
            runs("echo yes >> ~/notes/a.md"),
            says("Noted."),
            says("Noted again."),
            says("Two lines."),
        ];
        let model = Scripted::start(machine, json!({"main": steps}));
        let dialogue = [
            (PROMPT, "Rewrite \\\rthe readme\r"),
            ("+rewritten", ""),
            (PROMPT, "/undo\r"),
            (PROMPT, "Take a note\r"),
            ("[y/N]", "\r"),
            ("[y/N]", "y\r"),
            (PROMPT, "/retry\r"),
            (PROMPT, "/forge echo $((6 * 7))\r"),
            (PROMPT, "/multi\r"),
            (PROMPT, "one\r"),
            (PROMPT, "two\r"),
            (PROMPT, ".\r"),
            (PROMPT, "/help\r"),
            (PROMPT, "/tools\r"),
            (PROMPT, "/federation\r"),
            (PROMPT, "/status\r"),
            (PROMPT, "/nonsense\r"),
            (PROMPT, "\x04"),
        ];
        let mut done = on_terminal(machine, "aforge chat", &dialogue).exits(0);
        for shown in [
            "\x1b[1mdone",
            "undone:",
            "Noted again.",
            "/sessions",
            "arif_memory",
            "No servers",
            "7,700 tokens",
            "no command /nonsense",
        ] {
            done = done.says(shown);
        }
        assert_eq!([machine.read("README.md"), machine.read("~/notes/a.md")], ["readme\n", "notes\nyes\n"]);
        let heard = model.last_heard();
        assert!(["Rewrite \\nthe readme", "one\\ntwo", "42"].iter().all(|text| heard.contains(text)), "{heard}");
    });
}

#[test]
fn ctrl_c_stops_a_reply_and_a_command_and_the_conversation_loads_again() {
    on_one_sandbox(|machine| {
        let steps = [
            json!({"text": "Thinking aloud", "end": "hang"}),
            runs("sleep 600; touch late"),
            says("A heron."),
            says("Still a heron."),
        ];
        let model = Scripted::start(machine, json!({"main": steps}));
        let dialogue = [
            (PROMPT, "Name a bird\r"),
            ("aloud", "\x03"),
            (PROMPT, "Wait\r"),
            ("touch late", "\x03"),
            (PROMPT, "Go on\r"),
            (PROMPT, "Half a thought\x03"),
            (PROMPT, "/save birds\r"),
            (PROMPT, "\x03"),
        ];
        on_terminal(machine, "aforge chat", &dialogue).exits(0).says("interrupted").says("aforge chat -c");
        let dialogue = [
            (PROMPT, "/sessions\r"),
            ("birds", ""),
            (PROMPT, "/load BIRDS\r"),
            ("A heron.", ""),
            (PROMPT, "\x1b[A\x1b[A\x1b[A\x1b[A\r"),
            ("Still a heron.", ""),
            (PROMPT, "/quit\r"),
        ];
        on_terminal(machine, "aforge chat", &dialogue).exits(0);
        let heard = model.last_heard();
        assert!(heard.contains("Name a bird") && heard.matches("Go on").count() >= 2, "{heard}");
        assert_eq!(heard.matches("stopped before it was done").count(), 2, "{heard}");
        assert!(!machine.path("late").exists());
    });
}

#[test]
fn after_a_crash_the_conversation_goes_on_and_no_call_is_repeated() {
    on_one_sandbox(|machine| {
        let model = Scripted::start(machine, json!({"main": [runs("echo once >> log; sleep 600"), says("Checked.")]}));
        let mut chat = machine.start(&["chat", "-p", "Append"]);
        eventually("the command has begun", || machine.read("log") == "once\n");
        chat.kill().and_then(|()| chat.wait()).unwrap();
        let dialogue = [("was not closed", ""), (PROMPT, "/load\r"), (PROMPT, "/retry\r"), (PROMPT, "/quit\r")];
        on_terminal(machine, "aforge chat", &dialogue).exits(0).says("Checked.");
        assert!(model.results()[0].contains("was not repeated") && machine.read("log") == "once\n");
    });
}
