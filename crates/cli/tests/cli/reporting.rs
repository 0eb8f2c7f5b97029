//! `log` with filters, and `report`.

use serde_json::Value;

use crate::machine::{HOSTILE, HOSTILE_SHOWN, assert_plain, on_one_sandbox};

#[test]
fn the_log_is_filtered_by_time_actor_session_verdict_and_path() {
    on_one_sandbox(|machine| {
        machine.aforge(&["run", "--actor", "ci", "--session", "nightly", "-c", "cat README.md"]).exits(0);
        let between = jiff::Timestamp::now().to_string();
        machine.run_unseen("echo > data/made").exits(0);
        machine.run("rm -rf /").exits(77);
        machine.aforge(&["deny", machine.hold("npm publish")["id"].as_str().unwrap()]).exits(0);
        let cases: [(&[&str], &str); 11] = [
            (&["--actor", "CI"], "intent outcome"),
            (&["--session", "night"], "intent outcome"),
            (&["--until", &between], "intent outcome"),
            (&["--since", &between, "--verdict", "allow"], "intent outcome"),
            (&["--verdict", "hold"], "refusal deny"),
            (&["--verdict", "void,hold_888", "-n", "3", "--since", "1h", "--until", "today"], "refusal refusal deny"),
            (&["--verdict", "HOLD"], ""),
            (&["--path", "data/made", "--verdict", "allow"], "intent outcome"),
            (&["--path", "README.md", "--verdict", "SEAL", "-n", "1"], "outcome"),
            (&["--path", "src", "--verdict", "allow"], ""),
            (&["--until", "2001-01-01"], ""),
        ];
        for (flags, expected) in cases {
            let found = machine.aforge(&[&["log", "--json"], flags].concat()).exits(0).json_lines();
            assert_eq!(
                found.iter().map(|it| it["kind"].as_str().unwrap()).collect::<Vec<_>>().join(" "),
                expected,
                "{flags:?}"
            );
        }
        machine.aforge(&["log", "--since", "01/02/2026"]).exits(125).says("such as 2026-03-01");
    });
}

#[test]
fn a_command_is_plain_text_in_every_report_and_listing() {
    on_one_sandbox(|machine| {
        machine.run("ls").exits(0);
        machine.aforge(&["run", "--actor", "@who<b>", "--session", "s", "-c", HOSTILE]).exits(75);
        let report = |format: &str| machine.aforge(&["report", "--format", format, "--session", "s"]).exits(0).out;
        let json: Value = serde_json::from_str(&report("json")).unwrap();
        assert!(json["totals"]["holds"] == 1 && json["totals"]["runs"] == 0 && json["checkpoint"].is_string());
        assert!(json["receipts"][0]["text"].as_str().unwrap().contains(HOSTILE_SHOWN));

        let html = report("HTML");
        assert!(html.contains("&#60;img src=x") && !html.contains("<img") && !html.contains("<b>"), "{html}");
        machine.write("~/report.csv", report("csv"));
        let read = "import csv, json, sys; print(json.dumps(list(csv.DictReader(sys.stdin))[-1]))";
        let row =
            machine.shell(&format!("PYTHONUTF8=1 python3 -c '{read}' < ~/report.csv")).exits(0).json_lines().remove(0);
        let text = row["text"].as_str().unwrap();
        assert!(
            text.starts_with("'=cmd")
                && text.contains(";'@SUM")
                && text.contains(HOSTILE_SHOWN)
                && row["actor"] == "'@who<b>",
            "{row}"
        );

        let id = machine.last_receipt("refusal")["id"].take();
        for command in [
            "report",
            "report --format csv",
            "report --format json",
            "log",
            "log --json",
            "holds --json",
            &format!("vault prove {id}"),
        ] {
            assert_plain(&machine.shell(&format!("aforge {command}")).exits(0).out);
        }
        assert_plain(&crate::interactive::on_terminal(machine, "aforge vault export", &[]).exits(0).out);

        let edit = "import sqlite3; c = sqlite3.connect('vault.db'); c.execute('DELETE FROM entries WHERE seq = 1'); c.commit()";
        machine.shell(&format!("cd ~/.local/state/aforge && python3 -c \"{edit}\"")).exits(0);
        machine.aforge(&["report"]).exits(1).says("broken: entry 2");
    });
}

#[test]
fn the_diagnostic_log_explains_a_run_and_holds_no_secret() {
    on_one_sandbox(|machine| {
        let token = format!("ghp_{}", "a1B2".repeat(9));
        let run = |level: &str| {
            machine.shell(&format!("API_KEY={token} AFORGE_LOG={level} aforge run -c 'echo {token} > made; rm -r src'"))
        };
        let done = run("debug").exits(0).says("authorized").says("opened a record").says("completed");
        assert!(done.err.contains("secrets: found the secrets"), "{}", done.err);
        assert!(!done.err.contains(&token) && !done.err.contains("echo"), "{}", done.err);
        assert!(!run("").err.contains("DEBUG"));
        run("loud").says("AFORGE_LOG is not understood");
    });
}
