//! An application gets its own secret variables after one question.

use serde_json::json;

use super::{VALUE, set_variable};
use crate::hooks::{ask, denial, tool_call};
use crate::machine::{Machine, on_every_sandbox, on_one_sandbox};

const APP: &str = "python3 src/app.py";

/// The application succeeds only with the real value.
fn with_an_application(machine: &Machine) {
    set_variable(machine, "SECRET_KEY", VALUE);
    set_variable(machine, "UNRELATED_TOKEN", "Uu2-unrelated-5150");
    let length = VALUE.len();
    machine.write(
        "src/app.py",
        format!("import os\nkey = os.environ['SECRET_KEY']\nprint(key)\nassert len(key) == {length}"),
    );
}

#[test]
fn the_projects_code_gets_a_variable_that_it_names_after_one_question() {
    on_every_sandbox(|machine| {
        with_an_application(machine);
        machine.run("ls").exits(0);
        machine.run(APP).exits(75).says("SECRET_KEY").hides("UNRELATED_TOKEN");
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        for command in [APP, APP, "python3 -u src/app.py"] {
            machine.run(command).exits(0).says("[masked:SECRET_KEY]");
        }
        machine.run_unseen("printenv | grep ^UNREL").says("aforge-stand-in-");
        assert_eq!(machine.open_tickets(), [""; 0]);
    });
}

#[test]
fn a_denial_is_remembered_and_the_code_gets_a_stand_in() {
    on_one_sandbox(|machine| {
        with_an_application(machine);
        machine.run(APP).exits(75);
        machine.aforge(&["deny", &machine.next_ticket()]).exits(0);
        for _ in 0..2 {
            machine.run(APP).exits(1).says("aforge-stand-in-SECRET_KEY");
        }
        machine.set_user_settings("secrets.variables = ['SECRET_KEY']");
        machine.run(APP).exits(0);
        assert_eq!(machine.open_tickets(), [""; 0]);
    });
}

#[test]
fn a_waiting_command_goes_on_with_the_variable_once_it_is_approved() {
    on_one_sandbox(|machine| {
        with_an_application(machine);
        let waiting = machine.start(&["run", "--wait", "60", "-c", APP]);
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        crate::machine::finish(waiting).exits(0);
    });
}

#[test]
fn a_hook_asks_the_question_before_the_command_starts() {
    on_one_sandbox(|machine| {
        with_an_application(machine);
        machine.set_user_settings("agents.wait_seconds = 0");
        let call = tool_call(machine, "a", "Bash", json!({"command": APP}));
        assert!(denial("claude", &ask(machine, "claude", &call)).contains("SECRET_KEY"));
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        let answer = ask(machine, "claude", &call);
        machine.shell(answer["hookSpecificOutput"]["updatedInput"]["command"].as_str().unwrap()).exits(0);
    });
}

#[test]
fn a_variable_that_was_loaded_from_the_projects_own_file_needs_no_question() {
    on_one_sandbox(|machine| {
        with_an_application(machine);
        machine.write(".env", format!("SECRET_KEY={VALUE}"));
        machine.run(APP).exits(0).hides(VALUE);
    });
}

#[test]
fn a_failure_names_the_stand_ins_and_the_hint_works() {
    on_one_sandbox(|machine| {
        set_variable(machine, "LIBRARY_KEY", VALUE);
        let needs_key = "printenv | grep -q ^LIBRARY_K..=k7Qv";
        machine.run_unseen(needs_key).exits(1).says("stand-ins for LIBRARY_KEY");
        machine
            .run_approved(|| crate::machine::finish(machine.start_unseen(&["--allow-env", "LIBRARY_KEY"], needs_key)))
            .exits(0);
    });
}
