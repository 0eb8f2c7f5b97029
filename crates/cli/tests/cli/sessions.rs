//! `sessions`, `review`, turns, and the index behind the lists.

use serde_json::{Value, json};

use crate::hooks::{NO_WAIT, ask, tool_call};
use crate::machine::{HOSTILE, Machine, assert_plain, on_one_sandbox};

const SECRET: &str = "s3cr3t-Value-of-the-shop-91";

pub(crate) fn prompt(machine: &Machine, session: &str, text: &str) {
    let payload = json!({"session_id": session, "cwd": machine.project, "prompt": text}).to_string();
    assert_eq!(machine.aforge_fed(&["hook", "claude", "--prompt"], payload.as_bytes()).exits(0).out, "");
}

/// Two prompts' work, with something for each part of a review.
pub(crate) fn work_through_the_night(machine: &Machine) {
    machine.set_user_settings(NO_WAIT);
    machine.write(".env", format!("SHOP_KEY={SECRET}\n"));
    prompt(machine, "night", &format!("Add a build step. The key is {SECRET}"));
    machine
        .run_as(
            "night",
            "printf 'all:\\n\\ttrue\\n' > Makefile && git add Makefile && git commit -qm 'Add a build step'",
        )
        .exits(0);
    machine.run_as("night", "git push -q").exits(0);
    machine.run_as("night", "echo the tests fail >&2; exit 3").exits(3);
    machine.run_as("night", "npm publish").exits(75);
    machine.run_as("night", "npm publish").exits(75);
    machine.aforge(&["deny", &machine.next_ticket()]).exits(0);
    prompt(machine, "night", "Tidy up");
    machine.run_as("night", "rm -r src").exits(0);
    ask(
        machine,
        "claude",
        &tool_call(machine, "night", "Write", json!({"file_path": "README.md", "content": "tidy\n"})),
    );
    machine.write("README.md", "tidy\n");
}

#[test]
fn build_output_comes_last_in_a_review_and_new_files_in_it_take_one_line() {
    on_one_sandbox(|machine| {
        machine.write("node_modules/a/index.js", "old\n");
        let work = "mkdir -p .tox/bin; echo made | tee .tox/bin/a .tox/b node_modules/a/index.js; echo edit > src/z";
        machine.run_as("a", work).exits(0);
        let text = machine.aforge(&["review"]).exits(0).says(".tox/: 2 new files").out;
        assert!(!text.contains(".tox/b"), "{text}");
        assert!(text.split_once("+edit").unwrap().1.contains("node_modules/a/index.js"), "{text}");
        machine.aforge(&["review", "--format", "json"]).exits(0).says(".tox/bin/a");

        machine
            .run_as("b", &format!("mkdir .next; echo SHOP_KEY={SECRET} > .next/.env; echo {SECRET} > note"))
            .exits(0);
        machine.aforge(&["review"]).exits(0).says(".next/: 1 new file").says("+[masked:SHOP_KEY]");
    });
}

#[test]
fn undoing_a_turn_never_reaches_back_into_an_earlier_session() {
    on_one_sandbox(|machine| {
        prompt(machine, "earlier", "Make a file");
        machine.run_as("earlier", "touch made").exits(0);
        prompt(machine, "later", "Look around");
        machine.run_as("later", "ls").exits(0);
        machine.aforge(&["undo", "--turn"]).exits(1).says("`--session` chooses one");
        assert!(machine.path("made").exists());
        machine.aforge(&["undo", "--session", "earlier", "--turn"]).exits(0);
        assert!(!machine.path("made").exists());
    });
}

#[test]
fn a_review_tells_what_matters_first_and_the_ledger_has_no_prompt_or_output() {
    on_one_sandbox(|machine| {
        machine.aforge(&["review"]).exits(1).says("no agent has had a session");
        work_through_the_night(machine);
        machine.run_as("nightly", "true").exits(0);
        machine.aforge(&["review", "nigh"]).exits(1).says("more than one session");

        let text = machine.aforge(&["review", "night"]).exits(0).out;
        let in_order = [
            "Cannot be undone",
            "`git push -q` pushed",
            "Deleted",
            "src/, with 2 files",
            "Files that run later",
            "Makefile (created)",
            "Commits and pushes",
            " Add a build step\n",
            "Held or denied",
            "`npm publish`",
            "denied by",
            "Failed",
            "| the tests fail",
            "1. Add a build step. The key is [masked",
            "2. Tidy up",
            "Diff",
            "+tidy",
            "-draft",
        ];
        in_order
            .iter()
            .fold(text.as_str(), |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("{part}: {text}")).1);

        let sessions = machine.aforge(&["sessions", "--json"]).exits(0).json_lines();
        let counts = ["id", "agent", "runs", "files_changed", "holds", "failures"].map(|key| sessions[1][key].clone());
        assert_eq!(json!(counts), json!(["night", "claude", 5, 4, 1, 1]));
        machine.aforge(&["sessions"]).says("night    claude  project");
        assert_eq!(machine.aforge(&["review", "--format", "json"]).json_lines()[0]["session"]["id"], "nightly");

        let ledger = machine.aforge(&["log", "--json"]).out.replace("echo the tests fail", "");
        assert!(!ledger.contains("Tidy up") && !ledger.contains("the tests fail"));
        machine.shell(&format!("grep -r {SECRET} ~/.local/state/aforge/snapshots/transcripts-v1")).exits(1);
        machine.aforge(&["gc", "--days", "0"]).exits(0);
        machine.shell("grep -ra 'Tidy up' ~/.local/state/aforge").exits(1);
        machine.aforge(&["review", "night"]).exits(0).says("no changes left");
    });
}

#[test]
fn a_turn_is_undone_by_itself_and_the_undo_can_be_taken_back() {
    on_one_sandbox(|machine| {
        machine.run_as("quiet", "touch early").exits(0);
        machine.aforge(&["undo", "--turn"]).exits(1).says("no prompt of that session");
        work_through_the_night(machine);
        prompt(machine, "night", "Take that back");
        machine.aforge(&["diff", "--turn", "1", "--stat"]).says("create Makefile");
        let undone = machine.aforge(&["undo", "--turn"]).exits(0).says("turn 2 of session night");
        assert!(!undone.err.contains("git push"), "{undone:?}");
        assert_eq!([machine.read("README.md"), machine.read("src/draft.py")], ["readme\n", "draft\n"]);
        assert!(machine.path("Makefile").exists());
        machine.aforge(&["review"]).says("2. Tidy up (2 runs, undone)");
        assert!(machine.aforge(&["log", "--grep", "rm -r src"]).out.ends_with(", undone)\n"));

        machine.aforge(&["undo", &machine.last_run()]).exits(0);
        assert!(!machine.path("src").exists());
        machine.aforge(&["undo", "--turn"]).exits(0).says("turn 2");
        machine.aforge(&["undo", "--turn", "2"]).exits(1).says("that turn has no changes left");
        machine.aforge(&["undo", "--turn"]).exits(0).says("turn 1").says("cannot take back: `git push -q`");
        assert!(!machine.path("Makefile").exists() && machine.path("early").exists());
    });
}

#[test]
fn what_an_agent_wrote_stays_text_in_a_review() {
    on_one_sandbox(|machine| {
        prompt(machine, "s", "@everyone ``` <img src=x> \x1b[2J");
        machine.run_as("s", HOSTILE).exits(75);
        machine.run_as("s", "printf '````\\n</details><img src=x>\\033[2J\\n' | tee '<img src=x>'; false").exits(1);
        for format in ["text", "markdown", "json"] {
            assert_plain(&machine.aforge(&["review", "--format", format]).exits(0).out);
        }
        let markdown = machine.aforge(&["review", "--format", "markdown"]).out;
        let mut is_in_block = false;
        for event in pulldown_cmark::Parser::new(&markdown) {
            match event {
                pulldown_cmark::Event::Start(pulldown_cmark::Tag::CodeBlock(_)) => is_in_block = true,
                pulldown_cmark::Event::End(pulldown_cmark::TagEnd::CodeBlock) => is_in_block = false,
                pulldown_cmark::Event::Code(_) => {}
                other => assert!(is_in_block || !format!("{other:?}").contains(['@', '=']), "{other:?} in {markdown}"),
            }
        }
    });
}

#[test]
fn the_log_has_one_line_for_a_run_and_folds_a_preview_into_its_ticket() {
    on_one_sandbox(|machine| {
        machine.run("rm README.md").exits(0);
        machine.run("true # for a preview").exits(0);
        machine.run("git push --force").exits(75);
        let log = machine.aforge(&["log"]).exits(0).out;
        let lines: Vec<&str> = log.lines().collect();
        assert!(lines.len() == 3 && lines[0].contains("deleted  rm README.md") && lines[0].contains("exit 0"), "{log}");
        assert!(lines[2].contains("previewed by 2 commands"), "{log}");
        machine.aforge(&["log", "--grep", "ls-remote"]).says("git ls-remote");
    });
}

#[test]
fn the_index_finds_what_reading_the_whole_ledger_does() {
    on_one_sandbox(|machine| {
        let filters: [&[&str]; 9] = [
            &["--grep", "BUILD step"],
            &["--grep", "rm"],
            &["--session", "nig"],
            &["--actor", "Claude", "--verdict", "allow"],
            &["--verdict", "deny"],
            &["--path", "src/draft.py"],
            &["--path", "data/made"],
            &["--path", "data/late"],
            &["--since", "1h", "--until", "today"],
        ];
        let ids = |rows: &[Value]| rows.iter().map(|row| row["id"].clone()).collect::<Vec<_>>();
        let compare = || {
            for filter in filters {
                let whole = machine.aforge(&[&["report", "--format", "json"], filter].concat()).exits(0).out;
                let whole: Value = serde_json::from_str(&whole).unwrap();
                let indexed = machine.aforge(&[&["log", "--json"], filter].concat()).exits(0).json_lines();
                assert_eq!(ids(&indexed), ids(whole["receipts"].as_array().unwrap()), "{filter:?}");
            }
        };
        work_through_the_night(machine);
        machine.run_unseen("echo > data/made").exits(0);
        // This run's intent is indexed before its outcome names the path.
        let slow = machine.start_unseen(&[], "touch began; until test -e go; do sleep 0.05; done; echo > data/late");
        crate::machine::eventually("it has begun", || machine.path("began").exists());
        machine.aforge(&["sessions"]).exits(0);
        machine.write("go", "");
        crate::machine::finish(slow).exits(0);
        compare();

        machine.shell("AFORGE_HOME=~/other AFORGE_DATABASE_URL= aforge run --session elsewhere -c ls").exits(0);
        machine
            .shell(
                "AFORGE_HOME=~/other AFORGE_DATABASE_URL= aforge sessions && cp ~/other/index* ~/.local/state/aforge",
            )
            .exits(0);
        machine.shell("rm ~/.local/state/aforge/index*-shm").exits(0);
        assert!(!machine.aforge(&["sessions"]).exits(0).says("night").out.contains("elsewhere"));
    });
}

#[test]
fn undoing_turns_stays_in_one_session_and_reaches_each_of_its_projects() {
    on_one_sandbox(|machine| {
        machine.shell("git clone -q . in").exits(0);
        prompt(machine, "a", "One");
        machine.run_as("a", "touch first").exits(0);
        prompt(machine, "b", "Other");
        machine.run_as("b", "touch other").exits(0);
        prompt(machine, "a", "Two");
        machine.run_as("a", "touch second").exits(0);
        let inner = ["run", "--actor", "claude", "--session", "a", "--cwd", "in", "-c", "rm README.md"];
        machine.aforge(&inner).exits(0);

        machine.aforge(&["undo", "--turn"]).exits(0).says("turn 2 of session a").says("/in)");
        assert!(machine.path("in/README.md").exists() && !machine.path("second").exists());
        machine.aforge(&["undo", "--turn"]).exits(0).says("turn 1 of session a");
        machine.aforge(&["undo", "--turn"]).exits(1).says("`aforge sessions` lists them");
        assert!(machine.path("other").exists() && !machine.path("first").exists());
    });
}

#[test]
fn a_review_tells_a_move_from_a_deletion_and_names_a_file_that_others_edited() {
    on_one_sandbox(|machine| {
        machine.run_as("s", "mv src lib && echo one >> README.md").exits(0);
        machine.shell("echo mine >> README.md").exits(0);
        machine.run_as("s", "echo two >> README.md").exits(0);
        machine.aforge(&["install", "claude"]).exits(0);
        machine.aforge(&["doctor"]);
        let review = &machine.aforge(&["review", "--format", "json"]).exits(0).json_lines()[0];
        assert_eq!(json!([review["deleted"], review["edited_by_others"]]), json!([[], ["README.md"]]));
        assert_eq!(machine.aforge(&["sessions", "--json"]).json_lines().len(), 1);
    });
}

#[test]
fn what_a_person_wrote_between_two_runs_outlasts_the_undo_of_the_session() {
    on_one_sandbox(|machine| {
        for (session, first, mine, second) in [
            ("moved", "mv README.md c1", "echo mine1 >> c1", "mv c1 d1"),
            ("made", "echo new > c2", "echo mine2 >> c2", "mv c2 d2 && echo other > c2"),
            ("in-folder", "mv src lib", "echo mine3 > lib/mine", "mv lib pkg"),
            ("removed", "mkdir -p e/f && echo new > e/f/g", "echo mine4 >> e/f/g", "rm -r e"),
            ("copied", "echo new > c5", "echo mine5 >> c5", "cp c5 d5 && rm c5"),
        ] {
            machine.run_as(session, first).exits(0);
            machine.shell(mine).exits(0);
            machine.run_as(session, second).exits(0);
            machine.aforge(&["undo", "--session", session]);
            let word = mine.split(' ').nth(1).unwrap();
            machine.shell(&format!("grep -r {word} .")).exits(0);
        }
        assert_eq!([machine.read("README.md"), machine.read("src/draft.py")], ["readme\n", "draft\n"]);
    });
}

#[test]
fn a_file_that_was_changed_from_two_projects_is_undone_newest_first() {
    on_one_sandbox(|machine| {
        machine.shell("git clone -q . in").exits(0);
        machine.run_as("a", "echo outer >> in/README.md").exits(0);
        let inner = ["run", "--actor", "claude", "--session", "a", "--cwd", "in", "-c", "echo inner >> README.md"];
        machine.aforge(&inner).exits(0);
        machine.aforge(&["diff", "--session"]).exits(0).says("+outer").says("/in:").says("+inner");
        machine.aforge(&["undo", "--session"]).exits(0);
        assert_eq!(machine.read("in/README.md"), "readme\n");
    });
}
