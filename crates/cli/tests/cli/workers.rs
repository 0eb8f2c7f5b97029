//! Workers that take orders from NATS.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::database::Postgres;
use crate::fleet::{another_server, share};
use crate::machine::{Machine, eventually, finish, on_one_sandbox};
use crate::nats::{Nats, Running};
use crate::plans::{run_plan, write_plan};
use crate::served::{OPERATOR, Served, new_key};
use crate::team::member;

/// What it says is in `~/said`.
fn work(machine: &Machine, nats: &Nats, label: &str) -> Running {
    nats.lend_to(machine);
    let script = format!("exec aforge worker --label {label} 2> ~/said");
    let worker = Running(machine.command("bash").args(["-c", &script]).spawn().unwrap());
    eventually("it works", || machine.read("~/said").contains("working"));
    worker
}

#[test]
fn commands_and_plan_steps_go_to_their_label_and_an_order_runs_once() {
    let Some(nats) = Nats::start() else { return };
    on_one_sandbox(|server| {
        nats.lend_to(server);
        let served = Served::start(server, &[]);
        let [ana, builder, tester] =
            ["ana", "builder", "tester"].map(|name| member(server, &[&served], name, "sovereign"));
        let _workers = [work(&builder, &nats, "Build"), work(&tester, &nats, "test")];
        ana.aforge(&["run", "--on", "build", "-c", "true"]).exits(125).says("AFORGE_NATS_URL");
        nats.lend_to(&ana);
        let on = |label: &str, script: &str| ana.aforge(&["run", "--on", label, "-c", script]);
        on("gpu", "true").exits(125).says("no worker has had the label gpu");
        on("build", "rm -rf /").exits(77);

        let mut orders = nats.subscribe("aforge.orders.*");
        let done = on("build", "echo once >> ran; env; echo bad >&2; exit 3").exits(3).says("bad");
        assert!(
            done.out.contains("AFORGE_CONTAINED") && !done.out.contains("password") && !tester.path("ran").exists()
        );
        let (subject, order) = orders.next(Value::is_object);
        let forged: Value = serde_json::from_str(&order.to_string().replace("echo once", "echo twice")).unwrap();
        let mut renamed = order.clone();
        renamed["id"] = "0123456789abcd".into();
        [&order, &forged, &renamed, &json!("nonsense")]
            .into_iter()
            .for_each(|message| orders.publish(&subject, message));
        orders.publish("aforge.orders.test", &order);
        assert_eq!(served.call("shell", json!({"command": "cat ran", "on": "build"}))["stdout"], "once\n");
        eventually("the copy and the renamed order are refused", || {
            let refusals = server.aforge(&["log", "--verdict", "deny", "--json"]).out;
            refusals.contains("already been taken") && refusals.contains("no order for this command")
        });
        assert!(builder.read("~/said").contains("judge did not sign") && !tester.path("ran").exists());

        let held = "echo a >> ~/notes/a.md";
        on("build", held).exits(75);
        ana.aforge(&["approve", &ana.next_ticket()]).exits(1).says("someone else");
        assert_eq!(served.answer(OPERATOR, &json!(ana.next_ticket()), "APPROVE"), 200);
        on("build", held).exits(0);
        assert_eq!((builder.read("~/notes/a.md"), ana.read("~/notes/a.md")), ("notes\na\n".into(), "notes\n".into()));

        write_plan(
            &ana,
            json!([
                {"name": "make", "on": "build", "run": "touch made; echo 42", "rollback": "rm made"},
                {"name": "try", "on": "test", "run": "echo $OUT_MAKE > got", "verify": "false"},
            ]),
        );
        run_plan(&ana, &[]).exits(1);
        assert_eq!((tester.read("got"), builder.path("made").exists()), ("42\n".into(), false));

        let running = ana.start(&["run", "--on", "test", "-c", "touch begun; sleep 600"]);
        eventually("it runs", || tester.path("begun").exists());
        ana.shell(&format!("kill -INT {}", running.id())).exits(0);
        finish(running).exits(143);
        tester.aforge(&["undo"]).exits(0);
        assert!(!tester.path("begun").exists());

        let pushed =
            "git init -q --bare remote && git commit -qm one --allow-empty && git commit -qm two --allow-empty";
        builder.shell(&format!("{pushed} && git push -q ./remote HEAD:work && git reset -q HEAD^")).exits(0);
        on("build", "git push --force ./remote HEAD:work").exits(75);
        ana.aforge(&["holds"]).says("would lose 1 commit from work");

        let running = ana.start(&["run", "--on", "test", "-c", "touch begun; sleep 600"]);
        eventually("it runs", || tester.path("begun").exists());
        ana.aforge(&["halt"]).exits(0);
        finish(running).exits(143);
    });
}

/// The run's id, if the server answered that the command had run.
fn acknowledged(url: &str, key: &str, number: u32) -> Option<String> {
    let client: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let request = client.post(format!("{url}/tools/shell")).header("authorization", format!("Bearer {key}"));
    let on = Some("any").filter(|_| !number.is_multiple_of(3));
    let mut answer =
        request.send_json(json!({"command": format!("echo {number} >> ran; sleep 0.1"), "on": on})).ok()?;
    Some(answer.body_mut().read_json::<Value>().ok()?["result"]["run_id"].as_str()?.to_owned())
}

#[test]
fn a_fleet_outlives_a_killed_server_worker_database_and_bus_and_halts_as_one() {
    let Some((mut postgres, mut nats)) = Postgres::start().zip(Nats::start()) else { return };
    on_one_sandbox(|first| {
        let database = postgres.new_database();
        share(first, &postgres.url(&database));
        let others = [postgres.pooled_url(&database), postgres.url(&database)].map(|url| another_server(first, &url));
        let (hosts, key) = ([first, &others[0], &others[1]], new_key(first, "agent", "full"));
        hosts.iter().for_each(|host| nats.lend_to(host));
        let mut servers = Vec::from(hosts.map(|host| Served::with_key(host, &[], key.clone())));
        let urls: Vec<String> = servers.iter().map(|served| served.url.clone()).collect();
        // Each begins with the server that will be killed.
        let machines = ["w1", "w2", "w3"]
            .map(|name| member(first, &servers.iter().rev().collect::<Vec<_>>(), name, "limited-mutate"));
        let mut workers = Vec::from(machines.each_ref().map(|machine| work(machine, &nats, "any")));

        let (answered, next, is_over) = (Mutex::new(Vec::new()), AtomicU32::new(0), AtomicBool::new(false));
        let await_work = |count: usize| {
            for machine in machines.iter().take(count).chain(hosts.into_iter().take(2)) {
                let before = (machine.read("ran").len(), answered.lock().unwrap().len());
                eventually("work goes on", || {
                    machine.read("ran").len() != before.0 && answered.lock().unwrap().len() > before.1
                });
            }
        };
        std::thread::scope(|scope| {
            for url in urls.iter().chain(&urls) {
                scope.spawn(|| {
                    // The limit ends the load if the test fails.
                    while !is_over.load(Ordering::Relaxed) && next.load(Ordering::Relaxed) < 4000 {
                        match acknowledged(url, &key, next.fetch_add(1, Ordering::Relaxed)) {
                            Some(run) => answered.lock().unwrap().push(run),
                            None => std::thread::sleep(std::time::Duration::from_millis(200)),
                        }
                    }
                });
            }
            await_work(3);
            servers.pop();
            await_work(3);
            let before = machines[2].read("ran");
            eventually("the worker is in the middle of a command", || machines[2].read("ran") != before);
            workers.pop();
            await_work(2);
            postgres.order("kill");
            first.run("touch unrecorded").exits(125);
            machines[0].run("touch unrecorded").exits(75);
            postgres.order("start");
            await_work(2);
            nats.kill();
            nats.revive();
            workers.push(work(&machines[2], &nats, "any"));
            await_work(3);
            is_over.store(true, Ordering::Relaxed);
        });

        let mut alerts = nats.subscribe("arifOS.alerts");
        let sleepers = [(); 3].map(|()| first.start(&["run", "--on", "any", "-c", "touch begun; sleep 600"]));
        eventually("every worker is busy", || machines.iter().all(|machine| machine.path("begun").exists()));
        others[0].aforge(&["halt"]).exits(0);
        sleepers.into_iter().for_each(|sleeper| drop(finish(sleeper).exits(137).says("aforge halt")));
        alerts.next(|alert| alert["alert_type"] == "F13_HALT");

        first.aforge(&["vault", "verify"]).exits(0);
        let receipts = first.receipts();
        let field = |kind: &str, pointer: &str| -> Vec<&str> {
            let of_kind = receipts.iter().filter(|receipt| receipt["kind"] == kind);
            of_kind.filter_map(|receipt| receipt.pointer(pointer)?.as_str()).collect()
        };
        let are_distinct = |all: Vec<&str>| !all.is_empty() && all.iter().collect::<HashSet<_>>().len() == all.len();
        let (commands, ended) = (field("intent", "/command"), field("outcome", "/run"));
        assert!(answered.lock().unwrap().iter().all(|run| ended.contains(&run.as_str())));
        let everywhere = || machines.iter().chain(hosts);
        let ran: String = everywhere().flat_map(|machine| std::fs::read_to_string(machine.path("ran"))).collect();
        assert!(ran.lines().all(|number| commands.contains(&format!("echo {number} >> ran; sleep 0.1").as_str())));
        assert!(
            [ran.lines().collect(), field("intent", "/grant/claims/nonce"), field("intent", "/order"), ended]
                .into_iter()
                .all(are_distinct)
        );
        assert!(everywhere().all(|machine| !machine.path("unrecorded").exists()));
    });
}
