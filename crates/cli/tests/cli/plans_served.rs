//! Plans and jobs for the server's callers.

use serde_json::{Value, json};

use crate::machine::{eventually, on_one_sandbox};
use crate::served::{OPERATOR, Served, new_key};

#[test]
fn a_manifest_is_judged_whole_approved_once_and_run() {
    on_one_sandbox(|machine| {
        let (served, observer) = (Served::start(machine, &[]), new_key(machine, "watcher", "observe_only"));
        let toml = "[[step]]\nname = 'a'\nrun = 'echo a >> ~/notes/a.md'\n[[step]]\nname = 'b'\nneeds = ['a']\nrun = 'cat README.md'";
        let forge = |arguments: Value| served.call("arif_forge", arguments);
        assert_eq!(forge(json!({"manifest": toml, "mode": "dry_run"}))["decision"], "hold");
        assert_eq!(served.status_of(&observer, "arif_forge", json!({"manifest": toml})), 403);
        let held = forge(json!({"manifest": toml}));
        assert_eq!(
            (&held["status"], served.ask(&served.key, "/jobs/queue", None).1["count"].as_u64()),
            (&json!("held"), Some(1))
        );
        assert_eq!(served.answer(OPERATOR, &held["ticket_id"], "APPROVE"), 200);
        let done = forge(json!({"manifest": toml}));
        assert_eq!(
            (&done["status"], &done["result"]["steps"][1]["printed"]),
            (&json!("completed"), &json!("readme")),
            "{done}"
        );
        assert_eq!(machine.read("~/notes/a.md"), "notes\na\n");

        let refused = |manifest: Value| {
            served.status_of(&served.key, "arif_forge", json!({"mode": "plan", "manifest": manifest}))
        };
        assert_eq!(
            [json!({"step": [{"name": "a", "run": "x", "needs": ["a"]}]}), json!("[[step]\nname")].map(refused),
            [400, 400]
        );
        let agent = forge(json!({"manifest": {"step": [{"name": "a", "agent": "say what you remember"}]}}));
        assert_eq!(agent["status"], "held");
        assert_eq!(forge(json!({"mode": "cancel", "plan_id": agent["plan_id"]}))["result"]["status"], "interrupted");
        assert!(machine.open_tickets().is_empty());
    });
}

#[test]
fn a_background_plan_is_its_owners_to_watch_cancel_and_resume() {
    on_one_sandbox(|machine| {
        let (served, stranger) = (Served::start(machine, &[]), new_key(machine, "stranger", "full"));
        let command = "touch begun; until test -e go; do sleep 0.02; done";
        let id = served.call("arif_forge", json!({"manifest": command, "background": true}))["plan_id"].take();
        let path = format!("/jobs/{}", id.as_str().unwrap());
        let status = || served.ask(&served.key, &path, None).1["job"]["status"].take();
        eventually("it runs", || machine.path("begun").exists());
        assert_eq!(
            (status(), served.ask(OPERATOR, "/jobs/running", None).1["count"].take()),
            (json!("RUNNING"), json!(1))
        );

        let cancel = |key: &str| served.ask(key, &format!("{path}/cancel"), Some(&json!({}))).0;
        let resume = json!({"mode": "resume", "plan_id": id});
        assert_eq!((cancel(&stranger), served.status_of(&stranger, "arif_forge", resume.clone())), (404, 404));
        assert_eq!(served.ask(&stranger, "/jobs", None).1["count"], 0);
        assert_eq!((cancel(&served.key), status()), (200, json!("CANCELLED")));
        machine.write("go", "");
        assert_eq!(served.call("arif_forge", resume)["status"], "completed");
        assert_eq!(served.ask(&served.key, "/jobs/metrics", None).1["counts"]["COMPLETED"], 1);
    });
}

#[test]
fn a_plan_stops_when_its_key_is_withdrawn() {
    on_one_sandbox(|machine| {
        let served = Served::start(machine, &[]);
        let steps = json!([
            {"name": "a", "run": "touch begun; until test -e go; do sleep 0.02; done"},
            {"name": "b", "needs": ["a"], "run": "touch after"},
        ]);
        served.call("arif_forge", json!({"manifest": {"step": steps}, "background": true}));
        eventually("it runs", || machine.path("begun").exists());
        machine.aforge(&["actors", "remove", "agent"]).exits(0);
        machine.write("go", "");
        eventually("it has stopped", || crate::plans::last_plan(machine)["status"] == "interrupted");
        assert!(!machine.path("after").exists());
    });
}
