//! Metrics, traces, the mirror, events and the log.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::jobs::free_port;
use crate::machine::{Machine, eventually, lacks, on_one_sandbox};
use crate::nats::{Nats, Running};
use crate::peers::{Listening, installed};
use crate::scripted::{Scripted, says};
use crate::served::Served;

const DASHBOARD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/grafana/dashboard.json");

fn metrics(machine: &Machine, served: &Served) -> String {
    machine.shell(&format!("curl -sf {}/metrics", served.url)).exits(0).out
}

#[test]
fn prometheus_scrapes_the_server_and_every_query_of_the_dashboard_has_data() {
    on_one_sandbox(|machine| {
        if machine.shell("command -v prometheus").status != 0 {
            return lacks("Prometheus; run scripts/test");
        }
        let (served, address) = (Served::start(machine, &[]), format!("127.0.0.1:{}", free_port()));
        let job =
            json!({"job_name": "aforge", "static_configs": [{"targets": [served.url.trim_start_matches("http://")]}]});
        machine.write(
            "~/prometheus.yml",
            json!({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}).to_string(),
        );
        let flags =
            format!("--config.file ~/prometheus.yml --storage.tsdb.path ~/series --web.listen-address {address}");
        let _prometheus = Running(
            machine.command("bash").args(["-c", &format!("exec prometheus {flags} 2> ~/said")]).spawn().unwrap(),
        );
        let values = |query: &str| -> Vec<String> {
            machine.write("~/query", query.replace("$__rate_interval", "5m"));
            let answer = machine
                .shell(&format!("curl -sf {address}/api/v1/query --data-urlencode query@$HOME/query"))
                .json_lines();
            let series = answer.iter().flat_map(|answer| answer["data"]["result"].as_array().unwrap());
            series
                .map(|series| series["value"][1].as_str().unwrap().to_owned())
                .filter(|value| value != "NaN")
                .collect()
        };
        let model = Scripted::start(machine, json!({"main": [says("Hello"), says("Hello")]}));
        for round in ["1", "2"] {
            machine.run(&format!("echo {round} >> README.md; touch {round}.new")).exits(0);
            machine.run("rm *.new; false").exits(1);
            machine.approve(&machine.hold(&format!("echo {round} >> ~/notes/a.md"))).exits(0);
            machine
                .aforge(&["deny", machine.hold(&format!("echo {round} > ~/notes/b.md"))["id"].as_str().unwrap()])
                .exits(0);
            assert_eq!(served.shell("rm -rf /")["status"], "denied");
            model.chat(&[], "Say hello").exits(0);
            eventually("the round is scraped", || {
                values("sum(aforge_model_tokens_total) > 0 and count(up == 1)").len() == 1
                    && values(r#"arifos_verdicts_total{verdict="VOID"}"#) == [round]
            });
        }
        assert_eq!(values(r#"arifos_human_decision_total{decision="APPROVE"}"#), ["2"]);
        assert_eq!(values("sum(arifos_human_escalation_total)"), ["4"]);
        let dashboard: Value = serde_json::from_str(&std::fs::read_to_string(DASHBOARD).unwrap()).unwrap();
        let targets =
            dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array()).flatten();
        let queries: Vec<&str> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
        assert!(queries.len() > 8);
        queries.into_iter().for_each(|query| eventually(&format!("{query} has data"), || !values(query).is_empty()));
    });
}

#[test]
fn no_caller_can_make_labels_without_end() {
    on_one_sandbox(|machine| {
        let served = Served::start(machine, &[]);
        for number in 0..40 {
            let call = json!({"session_id": "s", "cwd": machine.project, "tool_name": format!("mcp__db{number}__query"), "tool_input": {"sql": "drop table a"}});
            machine.aforge_fed(&["hook", "claude"], call.to_string().as_bytes()).says("denied");
        }
        let text = metrics(machine, &served);
        let denials: Vec<&str> = text.lines().filter(|line| line.starts_with("arifos_void_events_total")).collect();
        assert!(denials.len() == 33 && denials.iter().any(|line| line.ends_with(r#"tool="other"} 8"#)), "{text}");
    });
}

#[test]
fn each_sink_hears_of_each_action_once_and_a_dead_one_stops_nothing() {
    let Some((peers, nats)) = installed().zip(Nats::start()) else { return };
    on_one_sandbox(|machine| {
        let model = Scripted::start(machine, json!({"main": [says("Hello")]}));
        let sinks = Listening::start(machine, &format!("{peers}/bin/python"), include_str!("peers/sinks.py"), "");
        nats.lend_to(machine);
        machine.variables.borrow_mut().extend([
            ("AFORGE_OTLP_URL", format!("{}/stuck", sinks.url)),
            ("LANGFUSE_BASE_URL", sinks.url.clone()),
            ("LANGFUSE_PUBLIC_KEY", "pk".into()),
            ("LANGFUSE_SECRET_KEY", "sk".into()),
            ("SUPABASE_URL", sinks.url.clone()),
            ("SUPABASE_KEY", "its-key".into()),
        ]);
        let mut alerts = nats.subscribe("arifOS.*");
        let mut served = Served::start(machine, &["--upstream-env", "--log"]);
        let twin = Served::with_key(machine, &["--upstream-env"], served.key.clone());
        let secret = "ghp_0123456789abcdefghijklmnopqrstuvwxyzAB";
        served.shell(&format!("echo {secret}"));
        machine.run("npm publish").exits(75);
        model.chat(&[], "Say hello").exits(0);

        let heard = |path: &str| -> Vec<Value> {
            let lines = machine.read("~/calls");
            lines
                .lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .filter(|it| it["path"] == path)
                .collect()
        };
        let (traces, table) = ("/api/public/otel/v1/traces", "/rest/v1/arifosmcp_tool_calls");
        eventually("the sinks have heard", || heard(traces).len() == 3 && heard(table).len() == 3);
        let span = |name: &str, verdict: &str| {
            heard(traces).into_iter().find(|it| it["name"] == name && it["aforge.verdict"] == verdict).unwrap()
        };
        let (ran, held, asked) =
            (span("execute_tool shell", "SEAL"), span("execute_tool shell", "HOLD_888"), span("chat main", "SEAL"));
        assert_eq!(
            (&ran["login"], &ran["gen_ai.agent.name"], &ran["status"]),
            (&json!("Basic cGs6c2s="), &json!("agent"), &json!(0))
        );
        assert_eq!((&held["error.type"], &asked["gen_ai.operation.name"]), (&json!("held"), &json!("chat")));
        assert!(asked["gen_ai.usage.input_tokens"].as_u64().unwrap() > 0 && !machine.read("~/calls").contains(secret));
        let row = heard(table).into_iter().find(|row| row["agent_id"] == "agent").unwrap();
        assert_eq!(
            (&row["tool_name"], &row["result_code"], &row["login"]),
            (&json!("shell"), &json!("SEAL"), &json!("Bearer its-key"))
        );

        assert_eq!(alerts.next(|event| event["verdict"] == "SEAL").0, "arifOS.verdicts");
        assert_eq!(alerts.next(|event| event["alert_type"] == "888_HOLD").1["ticket"], machine.open_tickets()[0]);
        let mut log = BufReader::new(served.process.stdout.take().unwrap()).lines();
        let line = log.find(|line| line.as_ref().unwrap().contains("npm publish")).unwrap().unwrap();
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["level"], "warn");
        let has_dropped =
            |line: &str| line.starts_with(r#"aforge_telemetry_dropped_total{sink="otlp"}"#) && !line.ends_with(" 0");
        drop(sinks);
        eventually("drops are counted", || {
            [&served, &twin].iter().any(|it| metrics(machine, it).lines().any(has_dropped))
        });
        assert_eq!(served.shell("true")["exit_code"], 0);
    });
}

/// Starts `aforge serve` with `variables`, and its error stream in the file `~/said`.
fn serve_with(machine: &Machine, variables: &str) -> Running {
    machine.write("~/said", "");
    let script = format!("{variables} exec aforge serve --port 0 2> ~/said");
    let running = Running(machine.command("bash").args(["-c", &script]).spawn().unwrap());
    eventually("it serves", || machine.read("~/said").contains("serving"));
    running
}

#[test]
fn a_sinks_errors_are_shown_and_only_those_that_may_pass_are_retried() {
    let Some(peers) = installed() else { return };
    on_one_sandbox(|machine| {
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        let own =
            "-subj /CN=sink -CA root -CAkey root -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
        machine.shell(&format!("{new} -subj /CN=root -keyout - > root && {new} {own} -keyout - > sink.pem")).exits(0);
        machine.write("~/calls", "");
        let sinks =
            Listening::start(machine, &format!("{peers}/bin/python"), include_str!("peers/sinks.py"), "sink.pem");
        let (url, said) = (sinks.url.replace("http:", "https:"), || machine.read("~/said"));
        let step = |awaited: &str| {
            machine.run("true").exits(0);
            eventually(awaited, || said().contains(awaited));
        };

        let distrusting = serve_with(machine, &format!("AFORGE_OTLP_URL={url}/other"));
        step("UnknownIssuer");
        drop(distrusting);
        let _server = serve_with(machine, &format!("SSL_CERT_FILE=root AFORGE_OTLP_URL={url}/fussy"));
        step("too old");
        step("no such dataset");
        machine.run("false").exits(1);
        eventually("the next is sent", || machine.read("~/calls").contains(r#""aforge.command": "false""#));
        let time = |line: &str| serde_json::from_str::<Value>(line).unwrap()["time"].as_f64().unwrap();
        let times: Vec<f64> = machine.read("~/calls").lines().map(time).collect();
        assert!(times.len() == 4 && times[1] - times[0] >= 3.0, "{times:?} {}", said());
    });
}

#[test]
fn nats_says_why_it_refuses_a_login_or_an_event() {
    on_one_sandbox(|machine| {
        let port = free_port();
        let user = "{user: reader, password: right, permissions: {publish: {deny: \">\"}}}";
        machine.write("~/nats.conf", format!("listen: \"127.0.0.1:{port}\"\nauthorization {{ users = [{user}] }}"));
        let script = "PATH=$PATH:/usr/sbin; exec nats-server -c ~/nats.conf 2> /dev/null";
        let Some(_installed) = Nats::start() else { return };
        let _nats = Running(machine.command("bash").args(["-c", script]).spawn().unwrap());
        for (password, complaint) in [("wrong", "authorization violation"), ("right", "permissions violation")] {
            let _server = serve_with(machine, &format!("AFORGE_NATS_URL=nats://reader:{password}@127.0.0.1:{port}"));
            machine.run("true").exits(0);
            eventually(complaint, || machine.read("~/said").to_lowercase().contains(complaint));
        }
    });
}
