//! Upstream's vaults. `AFORGE_UPSTREAM_VAULTS` names a folder of files that upstream's own code wrote.

use serde_json::{Value, json};

use crate::machine::{Machine, on_one_sandbox, skipped};

/// Each with its format, a piece of its second line that its hash covers, and a field that none does.
const SAMPLES: [(&str, &str, &str, Option<&str>); 7] = [
    ("seal_chain", "seal-chain", "OBSERVE_ONLY", Some("verdict")),
    ("receipts_v2", "receipts", "C2_STANDARD", Some("intent_summary")),
    ("outcomes", "outcomes", "Refund", Some("actor_id")),
    ("outcomes_tool_calls", "outcomes", "", None),
    ("vault999", "kernel", "Refund", Some("tenant_id")),
    ("reality_ledger", "reality-ledger", "HOLD", None),
    ("aforge_vault999", "a-forge", "Refund", None),
];

fn verify(machine: &Machine, lines: &[String]) -> Value {
    machine.write("~/v.jsonl", format!("\u{feff}{}\r\n\r\n", lines.join("\r\n")));
    let done = machine.aforge(&["vault", "import", "--dry-run", "--json", "../v.jsonl"]);
    let report = done.json_lines().pop().unwrap_or_else(|| panic!("{done:?}"));
    assert_eq!(done.status, i32::from(report["broken"] != 0));
    report
}

fn broken_lines(report: &Value) -> Vec<u64> {
    let mut lines: Vec<u64> = report["breaks"].as_array().unwrap().iter().map(|it| it[0].as_u64().unwrap()).collect();
    lines.dedup();
    lines
}

#[test]
fn each_format_is_verified_and_taken_in_once_with_its_breaks_and_its_unprotected_fields() {
    let Ok(folder) = std::env::var("AFORGE_UPSTREAM_VAULTS") else {
        return skipped("AFORGE_UPSTREAM_VAULTS names no folder of upstream's sample vaults");
    };
    on_one_sandbox(|machine| {
        for (name, format, covered, unprotected) in SAMPLES {
            let text = std::fs::read_to_string(format!("{folder}/{name}.jsonl")).unwrap();
            let lines: Vec<String> = text.lines().map(str::to_owned).collect();
            let report = verify(machine, &lines);
            assert_eq!((&report["format"], &report["breaks"]), (&json!(format), &json!([])), "{name}");
            let fields = report["unprotected"].as_array().unwrap();
            assert!(unprotected.map_or(fields.is_empty(), |field| fields.contains(&json!(field))), "{name}: {report}");
            for taken in [lines.len(), 0] {
                assert_eq!(
                    machine.aforge(&["vault", "import", "--json", "../v.jsonl"]).exits(0).json_lines()[0]["taken_in"],
                    taken
                );
            }
            if covered.is_empty() {
                let again = verify(machine, &[&lines[..], &lines[..1]].concat());
                assert_eq!([&again["unlinked"], &again["restarts"], &again["broken"]], [2, 1, 0]);
                continue;
            }
            let with_second = |second: String| verify(machine, &[&[lines[0].clone(), second], &lines[2..]].concat());
            assert_eq!(broken_lines(&with_second(lines[1].replace(covered, "other"))), [2], "{name}");
            assert_eq!(broken_lines(&with_second("{cut".to_owned()))[0], 2, "{name}");
            assert_ne!(verify(machine, &lines[1..])["broken"], 0, "{name}");
        }
        machine.aforge(&["vault", "verify"]).exits(0);
        machine
            .aforge(&["log", "--verdict", "hold", "--session", "demo-2"])
            .says("upstream")
            .says("Refund 5000 to café");

        let chain = std::fs::read_to_string(format!("{folder}/seal_chain.jsonl")).unwrap();
        machine.write("~/v.jsonl", chain);
        let signed =
            |key: &str| machine.shell(&format!("ARIFOS_VAULT_HMAC_KEY={key} aforge vault import --dry-run ~/v.jsonl"));
        machine
            .aforge(&["vault", "import", "--format", "kernel", "../v.jsonl"])
            .exits(1)
            .says("in the seal-chain format");
        signed("").exits(0).says("were not checked");
        signed("fixture-key").exits(0);
        signed("another").exits(1).says("not signed with that HMAC key");
    });
}

#[test]
fn a_file_in_no_known_format_is_refused_and_nothing_is_taken_in() {
    on_one_sandbox(|machine| {
        machine.write("~/known", r#"{"event_id": "1", "hash": "", "summary": "TOKEN=hunter2 deploy"}"#);
        machine.aforge(&["vault", "import", "../known", "README.md"]).exits(1).says("--format");
        assert!(machine.receipts().is_empty());
        machine.aforge(&["vault", "import", "../known"]).exits(1).says("line 1: its hash is not that of its contents");
        assert!(!machine.last_receipt("imported").to_string().contains("hunter2"));
    });
}
