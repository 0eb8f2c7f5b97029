use serde_json::Value;

use crate::machine::{finish, on_every_sandbox, on_one_sandbox};

/// Every way to change one value, or to leave out one field.
pub(crate) fn alterations(value: &Value) -> Vec<Value> {
    let with = |put: &dyn Fn(&mut Value)| {
        let mut copy = value.clone();
        put(&mut copy);
        copy
    };
    match value {
        Value::Object(fields) => (fields.iter())
            .flat_map(|(name, field)| {
                let changed = alterations(field).into_iter().map(move |new| with(&|copy| copy[name] = new.clone()));
                changed.chain([with(&|copy| drop(copy.as_object_mut().unwrap().remove(name)))])
            })
            .collect(),
        Value::Array(items) if !items.is_empty() => {
            alterations(&items[0]).into_iter().map(|new| with(&|copy| copy[0] = new.clone())).collect()
        }
        Value::String(text) => vec![format!("{text}x").into()],
        Value::Number(number) => vec![(number.as_u64().unwrap() + 1).into()],
        Value::Bool(flag) => vec![(!flag).into()],
        _ => vec!["x".into()],
    }
}

#[test]
fn any_change_to_an_export_is_caught() {
    on_one_sandbox(|machine| {
        machine.run("npm publish").exits(75);
        machine.run("ls").exits(0);
        let entries = machine.aforge(&["vault", "export"]).exits(0).json_lines();
        machine.write("~/checkpoint", machine.aforge(&["vault", "checkpoint"]).exits(0).out.replace('\n', "\r\n"));
        let verify = |entries: &[Value], flags: &[&str]| {
            let text: String = entries.iter().map(|entry| format!("{entry}\r\n\r\n")).collect();
            machine.aforge_fed(&[&["vault", "verify", "-"], flags].concat(), format!("\u{feff}{text}").as_bytes())
        };
        let key = machine.aforge(&["vault", "key"]).out;
        machine.aforge_fed(&["vault", "verify", "-", "--key", key.trim()], b"").exits(1).says("is empty");
        verify(&entries, &["--checkpoint", "../checkpoint"]).exits(0).says("3 entries");
        for (position, entry) in entries.iter().enumerate() {
            for altered in alterations(entry) {
                let mut copy = entries.clone();
                copy[position] = altered;
                verify(&copy, &[]).exits(1);
            }
        }
        for order in [&[1, 2][..], &[0, 2], &[1, 0, 2], &[0, 2, 1], &[0, 1, 1, 2]] {
            verify(&order.iter().map(|&position| entries[position].clone()).collect::<Vec<_>>(), &[]).exits(1);
        }
        for kept in 0..3 {
            verify(&entries[..kept], &["--checkpoint", "../checkpoint"]).exits(1).says("the tail was cut");
        }
    });
}

#[test]
fn a_receipt_has_the_layers_the_tier_and_digests_but_no_secret() {
    on_every_sandbox(|machine| {
        machine.run("API_KEY=hunter2 cat README.md").exits(0);
        let [intent, outcome] = machine.receipts().try_into().unwrap();
        let layers: Vec<&Value> = intent["gate"].as_array().unwrap().iter().map(|result| &result["layer"]).collect();
        assert_eq!(layers, ["catastrophe", "model_capability", "grant", "approval"]);
        assert!(intent["tier"] == machine.tier && outcome["run"] == intent["id"] && outcome["stdout"]["bytes"] == 7);
        assert_eq!(machine.shell("grep -rlE 'hunter2|readme' ~/.local/state/aforge/vault*").out, "");
    });
}

#[test]
fn with_the_vault_unwritable_nothing_runs() {
    on_one_sandbox(|machine| {
        machine.run("true").exits(0);
        let read_only = (!rustix::process::geteuid().is_root() || machine.shell("id -u").out != "0\n")
            .then_some("chmod a-w vault.db*");
        for damage in read_only.into_iter().chain(["rm -f vault.db*; mkdir vault.db"]) {
            machine.shell(&format!("cd ~/.local/state/aforge; {damage}")).exits(0);
            machine.run("touch ran").exits(125).says("writable");
        }
        assert!(!machine.path("ran").exists());
    });
}

#[test]
fn twenty_first_runs_at_once_lose_no_receipt() {
    on_every_sandbox(|machine| {
        let runs: Vec<_> =
            (0..20).map(|number| machine.start(&["run", "-c", &format!("echo x > {number}.txt")])).collect();
        runs.into_iter().for_each(|run| drop(finish(run).exits(0)));
        let receipts = machine.receipts();
        let of_kind = |kind: &str| receipts.iter().filter(|receipt| receipt["kind"] == kind).count();
        assert_eq!((of_kind("intent"), of_kind("outcome")), (20, 20));
        machine.aforge(&["vault", "verify"]).exits(0).says("40 entries");
    });
}
