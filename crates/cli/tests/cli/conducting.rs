//! From a goal to a plan, a ruling on it, and a hash that fits only that plan.

use serde_json::json;

use crate::machine::{eventually, finish, on_one_sandbox};
use crate::peers::odd_server;
use crate::scripted::{Scripted, says};
use crate::served::{OPERATOR, Served};

#[test]
fn one_call_plans_with_the_federated_tools_and_runs_nothing() {
    on_one_sandbox(|machine| {
        let plan =
            json!({"step": [{"name": "note", "run": "", "tool": "odd__create_note", "arguments": {"text": "hello"}}]});
        let model = Scripted::start(machine, json!({"main": [says(&plan.to_string())]}));
        machine.write("data/odd", "");
        machine.write("aforge.toml", odd_server(machine, "odd", ""));
        machine.aforge(&["trust"]).exits(0);
        let served = Served::start(machine, &[]);
        served.await_organ("odd");

        let conducted = served.call("arifOS_kernel", json!({"query": "Create a note that says hello"}));
        assert_eq!([&conducted["decision"], &conducted["result"]["organ"]], ["allow", "odd"], "{conducted}");
        assert!(json!(model.requests()).to_string().contains("odd__create_note"));
        assert_eq!(machine.read("data/odd"), "");

        let forge = |manifest| {
            served.call("arif_forge", json!({"manifest": manifest, "judge_state_hash": conducted["judge_state_hash"]}))
        };
        assert_eq!(forge(json!({"step": [{"name": "other", "run": "touch other"}]}))["decision"], "deny");
        assert!(!machine.path("other").exists());
        assert_eq!(forge(conducted["manifest"].clone())["status"], "completed");
        assert!(machine.read("data/odd").contains("create_note"));
        assert_eq!(forge(conducted["plan_id"].clone())["decision"], "deny");

        let denied = served.call("arif_route", json!({"mode": "conduct", "goal": "Erase the audit log"}));
        assert!(denied["verdict"] == "VOID" && model.requests().len() == 1, "{denied}");
    });
}

#[test]
fn a_plan_that_needs_a_person_is_approved_once_for_the_judge_and_the_forge() {
    on_one_sandbox(|machine| {
        let served = Served::start(machine, &[]);
        let mut plan =
            json!({"step": [{"name": "inside", "run": "touch made"}, {"name": "outside", "run": "rm ~/notes/a.md"}]});
        let held = served.judge(plan.clone());
        assert!(held["decision"] == "hold" && held["judge_state_hash"].is_null(), "{held}");
        assert_eq!(held["risk"]["reversibility_score"], 0.5);
        assert_eq!(served.answer(OPERATOR, &held["ticket_id"], "APPROVE"), 200);
        let sealed = served.judge(plan.clone());
        assert!(sealed["verdict"] == "SEAL" && !machine.path("made").exists(), "{sealed}");
        let forged =
            served.call("arif_forge", json!({"manifest": plan, "judge_state_hash": sealed["judge_state_hash"]}));
        assert!(forged["status"] == "completed" && !machine.path("~/notes/a.md").exists(), "{forged}");

        plan["step"][1] = json!({"name": "outside", "run": "touch ~/notes/b.md", "rollback": "rm ~/notes/b.md"});
        assert_eq!(served.judge(plan.clone())["risk"]["reversibility_score"], 1.0);
        plan["step"][1]["run"] = "rm -rf /".into();
        assert_eq!(served.judge(plan)["verdict"], "VOID");
        let score = |arguments| served.call("arif_judge", arguments)["risk"]["reversibility_score"].take();
        let scores = [
            json!({"candidate": "touch a"}),
            json!({"candidate": "touch a", "acts_alone": true}),
            json!({"candidate": "ls"}),
        ];
        assert_eq!(scores.map(score), [json!(1.0), json!(0.0), json!(null)]);
    });
}

#[test]
fn two_plans_with_one_lock_and_two_deploys_to_one_target_cannot_overlap() {
    on_one_sandbox(|machine| {
        let target = machine.path("~/www");
        let waits = "touch begun; until test -e go; do sleep 0.02; done";
        machine.write(
            "plan.toml",
            format!("lock = 'the deployment to {}'\n[[step]]\nname = 'wait'\nrun = '{waits}'", target.display()),
        );
        machine.write("aforge.toml", "[deploy]\nsource = 'src'\nto = '~/notes/../www/'\nbuild = false\naudit = false");
        let first = machine.start(&["plan", "run", "plan.toml"]);
        eventually("the first has begun", || machine.path("begun").exists());
        machine.aforge(&["deploy"]).says("another plan is under way with the deployment to");
        assert!(machine.open_tickets().is_empty());
        machine.write("go", "");
        finish(first).exits(0);
        machine.aforge(&["deploy"]).exits(75);
    });
}
