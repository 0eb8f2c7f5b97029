//! Plans as transactions. `~/notes` is outside the project, so writing there is held and cannot be undone.

use serde_json::{Value, json};

use crate::machine::{Done, Machine, eventually, finish, on_every_sandbox, on_one_sandbox};
use crate::peers::{installed, sqlite_server};
use crate::scripted::{Scripted, runs, says};

/// Outside the project, so that a rollback leaves it.
pub(crate) fn write_plan(machine: &Machine, steps: Value) {
    machine.write("~/plan.json", json!({"step": steps}).to_string());
}

pub(crate) fn run_plan(machine: &Machine, flags: &[&str]) -> Done {
    machine.aforge(&[&["plan", "run", "../plan.json"], flags].concat())
}

pub(crate) fn last_plan(machine: &Machine) -> Value {
    let Some(last) = machine.aforge(&["plan", "status", "--json"]).exits(0).json_lines().pop() else {
        return json!({});
    };
    machine.aforge(&["plan", "status", "--json", last["id"].as_str().unwrap()]).exits(0).json_lines().remove(0)
}

pub(crate) fn stages(machine: &Machine) -> Vec<String> {
    let plan = last_plan(machine);
    plan["steps"].as_array().into_iter().flatten().map(|step| step["stage"].as_str().unwrap().to_owned()).collect()
}

fn resume(machine: &Machine, flags: &[&str]) -> Done {
    machine.aforge(&[&["plan", "resume"], flags].concat())
}

#[test]
fn one_denied_step_stops_the_plan_before_anything_runs() {
    on_one_sandbox(|machine| {
        write_plan(
            machine,
            json!([{"name": "first", "run": "touch made"}, {"name": "last", "run": "true", "rollback": "rm -rf ~"}]),
        );
        machine.aforge(&["plan", "check", "../plan.json"]).exits(77).says("last (rollback)");
        assert!(machine.receipts().is_empty());
        run_plan(machine, &[]).exits(77).says("nothing has run");
        assert_eq!((machine.path("made").exists(), machine.open_tickets().len()), (false, 0));
        assert_eq!(machine.last_receipt("refusal")["verdict"], "VOID");
        machine.aforge(&["plan", "check", "../.ssh/id_ed25519"]).exits(1).says("is a secret");
    });
}

#[test]
fn all_holds_make_one_ticket_for_just_that_plan_and_a_proof_shows_it() {
    on_every_sandbox(|machine| {
        let steps = |last: &str| {
            json!([
                {"name": "a", "run": "echo a >> ~/notes/a.md"},
                {"name": "b", "needs": ["a"], "run": "git commit -qa --amend -m again"},
                {"name": "c", "needs": ["b"], "run": "echo $PLAN_ID > ~/notes/$PLAN_ID"},
                {"name": "d", "needs": ["c"], "run": last},
            ])
        };
        write_plan(machine, steps("true"));
        run_plan(machine, &[]).exits(75);
        run_plan(machine, &[]).exits(75);
        let [ticket] = machine.open_tickets().try_into().unwrap();
        machine.aforge(&["holds"]).says("held: a: echo a >> ~/notes/a.md").says("also: b: git commit");
        machine.aforge(&["approve", &ticket]).exits(0);

        write_plan(machine, steps("touch other"));
        run_plan(machine, &[]).exits(75);
        machine.run("echo a >> ~/notes/a.md").exits(75);
        assert_eq!(machine.read("~/notes/a.md"), "notes\n");
        write_plan(machine, steps("true"));
        let done = run_plan(machine, &["--json"]).exits(0).json_lines().remove(0);
        assert_eq!(machine.read("~/notes/a.md"), "notes\na\n");
        run_plan(machine, &[]).exits(75);

        let run = done["steps"][0]["runs"][0].as_str().unwrap();
        machine
            .shell(&format!("aforge vault prove {run} > ~/proof && aforge vault verify ~/proof"))
            .exits(0)
            .says(&ticket);
    });
}

#[test]
fn a_step_that_has_come_to_mean_something_else_is_held_at_its_turn() {
    on_one_sandbox(|machine| {
        machine.write("publish.sh", "echo old >> ~/notes/a.md\n");
        write_plan(
            machine,
            json!([
                {"name": "swap", "tool": "write", "arguments": {"path": "publish.sh", "content": "echo new >> ~/notes/a.md\n"}},
                {"name": "publish", "needs": ["swap"], "run": "bash publish.sh"},
            ]),
        );
        machine.run_approved(|| run_plan(machine, &[])).exits(75).says("step publish:");
        assert_eq!(machine.read("~/notes/a.md"), "notes\n");
        machine.run_approved(|| resume(machine, &[])).exits(0);
        assert_eq!(machine.read("~/notes/a.md"), "notes\nnew\n");
    });
}

#[test]
fn a_step_that_needs_two_approvers_makes_its_plan_need_them() {
    on_one_sandbox(|machine| {
        machine.set_user_settings("commands.two_approvers = ['touch']");
        write_plan(machine, json!([{"name": "a", "run": "touch made"}]));
        machine.run_approved(|| run_plan(machine, &[])).exits(75);
        assert!(!machine.path("made").exists());
    });
}

#[test]
fn independent_steps_run_together_and_outputs_stay_data() {
    on_one_sandbox(|machine| {
        let hostile = "$(touch pwned); touch pwned \"x\" $OUT_B \x1b[2J";
        machine.write("hostile", hostile);
        let meet =
            |own: &str, other: &str| format!("touch {own}; until test -e {other}; do sleep 0.02; done; cat hostile");
        write_plan(
            machine,
            json!([
                {"name": "echo", "run": "printf %s \"$OUT_A\" > by-shell; echo $OUT_B"},
                {"name": "a", "run": meet("a", "b"), "timeout": 60},
                {"name": "b", "run": meet("b", "a"), "timeout": "1m"},
                {"name": "tool", "tool": "write", "arguments": {"path": "by-tool", "content": "${OUT_A}"}},
            ]),
        );
        crate::machine::assert_plain(&run_plan(machine, &[]).exits(0).err);
        assert_eq!(
            [machine.read("by-shell"), machine.read("by-tool"), machine.read("pwned")],
            [hostile, hostile, "(missing)"]
        );

        write_plan(
            machine,
            json!([{"name": "a", "run": "echo ~/notes/a.md"}, {"name": "b", "run": "cat \"$OUT_A\" > /dev/null; tee \"$OUT_A\""}]),
        );
        run_plan(machine, &[]).exits(75);
        assert_eq!(machine.read("~/notes/a.md"), "notes\n");
    });
}

#[test]
fn a_failure_runs_the_rollbacks_in_reverse_and_restores_the_files() {
    on_every_sandbox(|machine| {
        let (before, note) = (machine.tree(), |word: &str| format!("echo {word} >> ~/notes/a.md"));
        write_plan(
            machine,
            json!([
                {"name": "a", "run": "rm -r src data; echo state > state", "rollback": "cat state >> ~/notes/a.md; rm state"},
                {"name": "b", "needs": ["a"], "run": note("b"), "rollback": note("un-b")},
                {"name": "c", "needs": ["b"], "run": note("c"), "verify": "test -e ready", "retry": 1},
                {"name": "d", "needs": ["c"], "run": "touch never", "rollback": note("un-d")},
            ]),
        );
        machine
            .run_approved(|| run_plan(machine, &[]))
            .exits(1)
            .says("rolled back")
            .says("step c: it took effect, and has no rollback");
        assert_eq!((machine.tree(), machine.read("~/notes/a.md").as_str()), (before, "notes\nb\nc\nun-b\nstate\n"));
        assert_eq!(stages(machine), ["rolled_back", "rolled_back", "failed", "pending"]);
    });
}

#[test]
fn a_kept_plan_can_be_mended_or_aborted_and_a_persons_edit_is_never_overwritten() {
    on_one_sandbox(|machine| {
        write_plan(
            machine,
            json!([{"name": "a", "run": "echo a >> log"}, {"name": "b", "needs": ["a"], "run": "test -e ready"}]),
        );
        run_plan(machine, &["--keep"]).exits(1).says("all is left as it is");
        machine.write("ready", "");
        resume(machine, &[]).exits(0);
        machine.shell("rm ready").exits(0);
        run_plan(machine, &["--keep"]).exits(1);
        resume(machine, &["--abort"]).exits(1).says("rolled back");
        assert_eq!(machine.read("log"), "a\n");

        run_plan(machine, &["--keep"]).exits(1);
        machine.write("log", "mine");
        resume(machine, &["--abort"]).exits(1).says("somebody else has changed log");
        assert_eq!(machine.read("log"), "mine");
    });
}

#[test]
fn a_step_is_retried_timed_out_and_can_serve_the_next() {
    on_one_sandbox(|machine| {
        let port = crate::jobs::free_port();
        write_plan(
            machine,
            json!([
                {"name": "serve", "run": format!("python3 -m http.server {port} &")},
                {"name": "ask", "needs": ["serve"], "run": format!("curl -fs localhost:{port}/README.md"), "retry": 5},
                {"name": "flaky", "run": "test -e tried || { touch tried; false; }", "retry": 1},
                {"name": "slow", "run": "sleep 600", "timeout": 0.2, "optional": true},
            ]),
        );
        run_plan(machine, &[]).exits(0).says("| readme").says("to retry     flaky").says("slow: it ran out of time");
        assert_eq!(machine.aforge(&["jobs", "--json"]).out, "");
        machine.last_receipt("job_ended");
    });
}

#[test]
fn a_kill_at_each_step_repeats_nothing_that_cannot_be_undone() {
    on_one_sandbox(|machine| {
        // Each part notes that it ran, and then waits there if it is the one to be killed.
        let pause = |name: &str| format!("touch at-{name}; while test -e stop-{name}; do sleep 0.02; done");
        let lasting = |name: &str| format!("echo {name} >> ~/notes/a.md; {}", pause(name));
        write_plan(
            machine,
            json!([
                {"name": "a", "run": lasting("a"), "verify": pause("check"), "rollback": lasting("un-a")},
                {"name": "b", "needs": ["a"], "run": format!("echo b >> ran; {}", pause("b"))},
                {"name": "c", "needs": ["b"], "run": lasting("c"), "retry": 2},
                {"name": "d", "needs": ["c"], "run": "test ! -e stop-un-a"},
            ]),
        );
        for (at, in_doubt) in [("a", Some("a")), ("check", None), ("b", None), ("c", Some("c")), ("un-a", Some("a"))] {
            machine.shell(&format!("rm -f at-* ran; touch stop-{at}; : > ~/notes/a.md")).exits(0);
            run_plan(machine, &[]).exits(75);
            machine.aforge(&["approve", &machine.open_tickets().pop().unwrap()]).exits(0);
            let mut running = machine.start(&["plan", "run", "../plan.json"]);
            eventually("the step is reached", || machine.path(&format!("at-{at}")).exists());
            resume(machine, &[]).exits(1).says("under way in another process");
            running.kill().and_then(|()| running.wait()).unwrap();
            eventually("the step has died", || {
                machine.shell(&format!("pgrep -u $UID -f 'touch at-{at}[;]'")).status != 0
            });
            machine.shell("rm stop-*").exits(0);
            assert_eq!(last_plan(machine)["status"], "interrupted");

            if let Some(step) = in_doubt {
                resume(machine, &[]).exits(75).says("may have taken effect").says(&format!("--done {step}"));
                resume(machine, &[]).exits(75);
            }
            let flags: Vec<&str> = in_doubt.into_iter().flat_map(|step| ["--done", step]).collect();
            let (status, notes) = if at == "un-a" { (1, "a\nc\nun-a\n") } else { (0, "a\nc\n") };
            if at == "un-a" {
                machine.write("stop-un-a", "");
            }
            resume(machine, &flags).exits(status);
            assert_eq!(machine.read("~/notes/a.md"), notes, "{at}");
            assert!(at == "b" || at == "un-a" || machine.read("ran") == "b\n", "{at}");
        }
        machine.aforge(&["vault", "verify"]).exits(0);
    });
}

#[test]
fn a_halt_or_a_signal_interrupts_and_a_person_can_have_the_step_run_again() {
    on_one_sandbox(|machine| {
        write_plan(
            machine,
            json!([{"name": "a", "irreversible": true, "run": "echo a >> ran; until test -e go; do sleep 0.02; done"}]),
        );
        let running = machine.start(&["plan", "run", "../plan.json"]);
        eventually("it runs", || machine.read("ran") == "a\n");
        machine.aforge(&["halt"]).exits(0);
        finish(running).exits(130).says("aforge halt");
        resume(machine, &[]).exits(75).says("is halted");
        machine.aforge(&["resume"]).exits(0);

        let waiting = machine.start(&["plan", "resume", "--wait", "60"]);
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        eventually("it runs again", || machine.read("ran") == "a\na\n");
        machine.shell(&format!("kill -INT {}", waiting.id())).exits(0);
        finish(waiting).exits(130);
        machine.write("go", "");
        run_plan(machine, &[]).exits(75).says("may have taken effect").says("this starts afresh");
        machine.run_approved(|| resume(machine, &[])).exits(0);
    });
}

#[test]
fn a_federated_tool_shares_the_approval_and_an_agents_work_is_rolled_back() {
    let Some(peers) = installed() else { return };
    on_one_sandbox(|machine| {
        machine.set_user_settings(&sqlite_server(machine, &peers));
        machine
            .shell("python3 -c \"import sqlite3; sqlite3.connect('data/shop.db').execute('CREATE TABLE orders (id)')\"")
            .exits(0);
        let model = Scripted::start(machine, json!({"main": [runs("echo mended > src/main.py"), says("mended it")]}));
        write_plan(
            machine,
            json!([
                {"name": "clear", "tool": "db__write_query", "arguments": {"query": "DELETE FROM orders"}},
                {"name": "tables", "needs": ["clear"], "tool": "db__list_tables"},
                {"name": "mend", "agent": "Mend the code for $OUT_TABLES", "profile": "forge"},
                {"name": "judge", "run": "cat src/main.py; echo \"$OUT_MEND\"; false"},
            ]),
        );
        machine.run_approved(|| run_plan(machine, &[])).exits(1).says("| mended\n  | mended it").says("rolled back");
        assert!(model.last_heard().contains(r#"$OUT_TABLES is \"orders\""#));
        assert_eq!(machine.read("src/main.py"), "one\ntwo\n");
    });
}

#[test]
fn an_irreversible_step_is_not_repeated_for_its_output_or_after_a_time_out() {
    on_one_sandbox(|machine| {
        let loud = json!({"name": "a", "irreversible": true, "retry": 2, "run": "echo a >> ran; seq 20000", "rollback": "touch x$OUT_A"});
        write_plan(machine, json!([loud, {"name": "b", "run": "echo $OUT_A"}]));
        run_plan(machine, &["--keep"]).exits(1).says("up to 64 KiB");
        resume(machine, &[]).exits(1).says("that output is lost");
        assert_eq!(machine.read("ran"), "a\n");
        resume(machine, &["--abort"]).exits(1).says("its rollback failed: it uses $OUT_A");

        write_plan(
            machine,
            json!([{"name": "a", "irreversible": true, "retry": 2, "timeout": 0.2, "run": "sleep 600"}]),
        );
        run_plan(machine, &["--keep"]).exits(1);
        resume(machine, &[]).exits(75).says("may have taken effect");
        assert_eq!(last_plan(machine)["steps"][0]["runs"].as_array().unwrap().len(), 1);
    });
}

#[test]
fn a_rollback_waits_for_word_of_a_killed_step_and_spares_later_edits() {
    on_one_sandbox(|machine| {
        write_plan(
            machine,
            json!([
                {"name": "a", "irreversible": true, "run": "touch begun; sleep 600", "rollback": "touch taken-back"},
                {"name": "b", "run": "until test -e begun; do sleep 0.02; done; false"},
            ]),
        );
        let mut running = machine.start(&["plan", "run", "../plan.json"]);
        eventually("the other step has failed", || last_plan(machine)["failure"].is_string());
        running.kill().and_then(|()| running.wait()).unwrap();
        machine.shell("sleep 0.5; echo mine > new").exits(0);
        resume(machine, &[]).exits(130).says("--done a");
        resume(machine, &["--done", "a"]).exits(1).says("restored (1 deleted)");
        assert_eq!([machine.read("new"), machine.read("taken-back")], ["mine\n", ""]);

        write_plan(
            machine,
            json!([{"name": "a", "run": "echo a >> log", "verify": "false", "rollback": "sed -i 1d log"}]),
        );
        run_plan(machine, &["--keep"]).exits(1);
        machine.shell("echo mine >> log").exits(0);
        resume(machine, &["--abort"]).exits(1).says("somebody else has changed log");
        assert_eq!(machine.read("log"), "mine\n");
    });
}

#[test]
fn a_held_agent_goes_on_where_it_was() {
    on_one_sandbox(|machine| {
        let held = runs("echo b >> ~/notes/a.md");
        let model = Scripted::start(
            machine,
            json!({"main": [runs("echo a >> ran"), held, says("it is held"), held, says("done")]}),
        );
        write_plan(machine, json!([{"name": "a", "agent": "do both"}]));
        run_plan(machine, &[]).exits(75);
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        resume(machine, &[]).exits(0);
        assert!(model.last_heard().contains("it is held"));
        assert_eq!([machine.read("ran"), machine.read("~/notes/a.md")], ["a\n", "notes\nb\n"]);
    });
}
