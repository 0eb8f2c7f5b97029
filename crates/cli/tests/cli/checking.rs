use serde_json::{Value, json};

use crate::machine::on_one_sandbox;

#[test]
fn check_explains_and_neither_runs_nor_records() {
    on_one_sandbox(|machine| {
        let held = machine.aforge(&["check", "-c", "ls && git push --force"]).exits(75);
        held.says("held: `git push --force`")
            .says("effect  destroy")
            .says("rule    remote-loss")
            .says("safer   push to a new branch");
        let answer = machine.aforge(&["check", "--json", "--", "rm", "-rf", "src"]).exits(0).json_lines().remove(0);
        assert_eq!(
            (&answer["decision"], &answer["verdict"], &answer["effects"][1]["files"]),
            (&json!("allow"), &json!("PROVISIONAL"), &json!(2))
        );
        machine.aforge(&["check", "--uncontained", "-c", "rm -rf src"]).exits(75);
        machine.aforge(&["run", "--dry-run", "-c", "rm -rf src"]).exits(0);
        machine.aforge(&["check", "-c", "rm -rf /"]).exits(77);
        machine.aforge(&["check", "rm -rf /"]).exits(125).says("put -c before it");
        machine.aforge(&["check", "--cwd", "missing", "-c", "ls"]).exits(125).says("missing");
        assert!(machine.path("src").exists() && machine.receipts().is_empty());
    });
}

#[test]
fn a_batch_answers_every_line_in_order_and_never_allows_a_bad_one() {
    on_one_sandbox(|machine| {
        let long = json!({"id": "long", "command": "a".repeat((1 << 20) + 1)});
        let lines = format!(
            "\u{feff}{{\"id\": 7, \"command\": \"ls\"}}\r\n\r\nnot json\n{{\"id\": [1]}}\n{long}\n{}\n{{\"command\": \"rm -rf /\"}}",
            "[".repeat(9 << 20)
        );
        let answers = machine
            .aforge_fed(&["check", "--batch", "-"], lines.as_bytes())
            .exits(0)
            .says("limit of 1 MiB")
            .says("limit of 8 MiB")
            .json_lines();
        let pairs: Vec<Value> = answers.iter().map(|answer| json!([answer["id"], answer["decision"]])).collect();
        assert_eq!(
            json!(pairs),
            json!([[7, "allow"], [null, "hold"], [[1], "hold"], ["long", "hold"], [null, "hold"], [null, "deny"]])
        );
    });
}

#[test]
fn a_repository_file_that_is_a_pipe_or_huge_neither_hangs_a_ruling_nor_loosens_it() {
    on_one_sandbox(|machine| {
        for spoil in ["mkfifo", "truncate -s 100G"] {
            let files = ".git/HEAD .git/index .git/config .git/packed-refs .gitignore";
            machine.shell(&format!("mkdir -p build; touch build/a; rm -f {files}; {spoil} {files}"));
            machine.aforge(&["check", "-c", "git checkout main; rm -r build; git push --force"]).exits(75);
            machine.aforge(&["check", "--uncontained", "-c", "git reset --hard"]).exits(75);
        }
    });
}
