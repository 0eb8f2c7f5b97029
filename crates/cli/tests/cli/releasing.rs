//! `build`, `audit` and `deploy`. systemctl and Docker are stand-ins that record their arguments.

use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::jobs::free_port;
use crate::machine::{Machine, eventually, lacks, on_every_sandbox, on_one_sandbox};
use crate::peers::installed;
use crate::world::World;

const SEMGREP_RULE: &str =
    "rules: [{id: no-eval, pattern: eval(...), message: eval runs its input, languages: [python], severity: ERROR}]";
const VERIFIER: &str = r#"
import base64, json, subprocess, sys
envelope = json.load(open(sys.argv[1]))
payload, kind = base64.b64decode(envelope["payload"]), envelope["payloadType"].encode()
open("../signed", "wb").write(b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload))
open("../signature", "wb").write(base64.b64decode(envelope["signatures"][0]["sig"]))
verify = "openssl pkeyutl -verify -pubin -inkey ../key.pem -rawin -in ../signed -sigfile ../signature"
subprocess.run(verify.split(), check=True, stdout=sys.stderr)
print(payload.decode())"#;

struct Caddy(Child);

impl Drop for Caddy {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Puts programs in `~/bin`, ahead of the machine's own.
fn add_program(machine: &Machine, name: &str, script: &str) {
    machine.write(&format!("~/bin/{name}"), format!("#!/bin/sh\n{script}\n"));
    let path = machine.shell(&format!("chmod +x ~/bin/{name}; printf %s ~/bin:$PATH")).exits(0).out;
    machine.variables.borrow_mut().push(("PATH", path));
}

fn add_scanners(machine: &Machine, peers: &str) {
    machine.write("ruff.toml", "preview = true\nfix-only = true\n");
    add_program(machine, "ruff", &format!("exec {peers}/bin/ruff \"$@\""));
    add_program(machine, "semgrep", &format!("PATH={peers}/scanners/bin:$PATH exec semgrep \"$@\""));
    // Whichever this machine has would reach for the network.
    ["trivy", "gitleaks"].iter().for_each(|name| add_program(machine, name, "exit 127"));
    machine.write(".semgrep.yml", SEMGREP_RULE);
}

/// The statement, once OpenSSL has checked its signature.
fn built(machine: &Machine, flags: &[&str]) -> Value {
    machine.aforge(&[&["build", "-o", "../provenance"], flags].concat()).exits(0);
    machine.write("~/verifier.py", VERIFIER);
    machine
        .shell("aforge build --key > ~/key.pem && python3 ~/verifier.py ~/provenance")
        .exits(0)
        .json_lines()
        .remove(0)
}

#[track_caller]
fn assert_subject(machine: &Machine, statement: &Value, path: &str) {
    let digest = machine.shell(&format!("sha256sum < '{path}'")).exits(0).out[..64].to_owned();
    assert_eq!(statement["subject"], json!([{"name": path, "digest": {"sha256": digest}}]));
}

#[test]
fn what_cargo_finds_up_to_date_is_signed_and_what_it_no_longer_makes_is_not() {
    on_one_sandbox(|machine| {
        machine.write("Cargo.toml", "");
        machine.write("target/release/app", "built already");
        machine.write("target/release/removed", "from an earlier build");
        add_program(machine, "cargo", r#"echo "{\"filenames\":[\"$PWD/target/release/app\"],\"fresh\":true}""#);
        assert_subject(machine, &built(machine, &[]), "target/release/app");
    });
}

#[test]
fn each_kind_of_project_is_built_and_its_artifacts_signed() {
    on_one_sandbox(|machine| {
        machine.aforge(&["build"]).exits(1).says("there is no Cargo.toml");
        machine.write("Dockerfile", "FROM scratch");
        add_program(machine, "docker", &format!("test $1 = build || echo sha256:{}'  '$5", "a".repeat(64)));
        assert_eq!(built(machine, &[])["subject"][0]["name"], "aforge-build-project");

        machine.write("Makefile", "app: README.md\n\tcp README.md app\n\t-~/tool -c 'touch ~/notes/escaped'\n");
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        for _ in 0..2 {
            assert_subject(machine, &built(machine, &[]), "app");
        }
        assert!(!machine.path("~/notes/escaped").exists());
        for (quoted, name) in [("'README.md '", "README.md "), (r"'a\nb'", r"a\nb")] {
            machine.write("Makefile", format!("app:\n\techo made > {quoted}\n"));
            assert_subject(machine, &built(machine, &[]), name);
        }

        machine.write(
            "package.json",
            r#"{"scripts": {"build": "mkdir -p dist && cp -p README.md 'dist/a b.js' && chmod -R a+x dist"}}"#,
        );
        machine.write("dist/stale.js", "from an earlier build");
        let statement = built(machine, &["--artifact", "dist"]);
        assert_subject(machine, &statement, "dist/a b.js");
        let source = &statement["predicate"]["buildDefinition"]["resolvedDependencies"][0];
        assert_eq!(source["digest"]["gitCommit"], machine.shell("git rev-parse HEAD").out.trim());
        assert_eq!(
            (&source["annotations"]["dirty"], &machine.last_receipt("seal")["purpose"]),
            (&json!(true), &json!("provenance"))
        );
    });
}

#[test]
fn real_scanners_find_planted_faults_and_a_missing_one_is_never_clean() {
    let Some(peers) = installed() else { return };
    on_one_sandbox(|machine| {
        add_scanners(machine, &peers);
        add_program(machine, "gitleaks", "echo broken >&2; exit 2");
        machine.write("src/main.py", "import subprocess\nsubprocess.call(input(), shell=True)\neval(input())\n");
        machine.write("Makefile", "app:\n\ttouch app\n");
        let audit =
            machine.aforge(&["audit", "-o", "-"]).exits(0).says("HIGH src/main.py:2").says("HIGH src/main.py:3");
        let runs =
            audit.says("missing trivy").says("gitleaks: it exited with 2: broken").json_lines().remove(0)["runs"]
                .take();
        let first_rule = |run: &Value| {
            (
                run["tool"]["driver"]["name"].clone(),
                run["results"][0]["ruleId"].clone(),
                run["invocations"][0]["executionSuccessful"].clone(),
            )
        };
        let expected = json!([
            ["trivy", null, false],
            ["trivy-packages", null, false],
            ["semgrep", "no-eval", true],
            ["gitleaks", null, false],
            ["ruff", "S602", true]
        ]);
        assert_eq!(json!(runs.as_array().unwrap().iter().map(first_rule).collect::<Vec<_>>()), expected);
        assert_eq!(
            (machine.last_receipt("refusal")["verdict"].take(), machine.open_tickets().len()),
            (json!("HOLD_888"), 1)
        );

        add_program(machine, "semgrep", "exit 127");
        machine.aforge(&["build", "--audit"]).exits(0).says("HOLD_888");
        machine.write("aforge.toml", "[deploy]\nsource = 'src'\nto = '~/www'");
        machine.run_approved(|| machine.aforge(&["deploy"])).exits(75).says("HIGH or CRITICAL");
        assert!(!machine.path("~/www").exists());
    });
}

#[test]
fn a_web_app_is_deployed_behind_caddy_with_one_approval_and_a_broken_release_rolls_back() {
    let Some(peers) = installed() else { return };
    on_every_sandbox(|machine| {
        if machine.shell("command -v caddy && command -v rsync").status != 0 {
            return lacks("Caddy and rsync; run scripts/test");
        }
        add_scanners(machine, &peers);
        if machine.user.is_none() || machine.tier != "bubblewrap" {
            // It takes seconds to start.
            add_program(machine, "semgrep", "exit 127");
        }
        let (port, admin, home) = (free_port(), free_port(), machine.home.display());
        let site = format!(
            "{{\nadmin 127.0.0.1:{admin}\n}}\nhttp://127.0.0.1:{port} {{\nbind 127.0.0.1\nroot * {home}/www/current\nfile_server\n}}\n"
        );
        machine.write("Caddyfile", site);
        let _caddy =
            Caddy(machine.command("caddy").arg("run").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        let page = || machine.shell(&format!("curl -fs 127.0.0.1:{port}/"));
        eventually("Caddy is up", || page().status == 22);
        machine.write("Makefile", "site:\n\trm -rf dist && cp -r pages dist && echo KEY=1 > dist/.env\n");
        let settings = format!(
            "source = 'dist'\nto = '~/www'\ncaddy = 'Caddyfile'\ncaddy_admin = '127.0.0.1:{admin}'\nhealth = 'http://127.0.0.1:{port}/'"
        );
        machine.write("aforge.toml", format!("[deploy]\n{settings}\nhealth_tries = 1"));
        let deploy = |file: &str, text: &str| {
            machine.shell(&format!("rm -rf pages && mkdir pages && echo {text} > pages/{file}")).exits(0);
            machine.run_approved(|| machine.aforge(&["deploy"]))
        };

        deploy("other.html", "broken").exits(1).says("rolled back");
        assert!(!machine.path("~/www/current").is_symlink());
        deploy("index.html", "first").exits(0).says("signed").says("0 findings");
        deploy("index.html", "second").exits(0);
        assert_eq!((page().out.as_str(), machine.path("~/www/current/.env").exists()), ("second\n", false));
        deploy("other.html", "broken").exits(1).says("step health failed").says("rolled back");
        assert_eq!([page().out, machine.read("dist/index.html")], ["second\n", "second\n"]);
        assert_eq!(machine.receipts().iter().filter(|receipt| receipt["kind"] == "approve").count(), 4);

        if machine.user.is_none() {
            machine.shell("rm pages/*").exits(0);
            machine.write("pages/other.html", "kept");
            machine.run_approved(|| machine.aforge(&["deploy", "--keep"])).exits(1);
            deploy("index.html", "third").exits(0);
            machine.aforge(&["plan", "resume", "--abort"]).exits(1).says("rolled back  switch");
            assert_eq!(page().out, "third\n");
        }
    });
}

#[test]
fn an_image_needs_a_lease_and_a_service_is_restarted() {
    on_one_sandbox(|machine| {
        let log = tempfile::NamedTempFile::new().unwrap();
        std::os::unix::fs::chown(log.path(), machine.user, None).unwrap();
        let record = format!("echo ${{0##*/}} \"$@\" >> {}", log.path().display());
        add_program(machine, "docker", &format!("{record}; test $1 != image || echo sha256:{}'  'app", "a".repeat(64)));
        add_program(machine, "systemctl", &record);
        machine.write("aforge.toml", "[deploy]\nimage = 'registry.test/app:1'\nrestart = 'app.service'\naudit = false");
        let held = || machine.aforge(&["deploy", "--json"]).exits(75).json_lines().remove(0);
        held()["tickets"]
            .as_array()
            .unwrap()
            .iter()
            .for_each(|id| _ = machine.aforge(&["approve", id.as_str().unwrap()]).exits(0));
        let again = held();
        assert_eq!((&again["tickets"], std::fs::read(log.path()).unwrap().len()), (&again["leases_needed"], 0));
        machine.aforge(&["approve", again["tickets"][0].as_str().unwrap(), "--for", "1h"]).exits(0);
        machine.aforge(&["deploy"]).exits(0);
        let calls = std::fs::read_to_string(log.path()).unwrap();
        let last = "docker tag aforge-build-project registry.test/app:1\ndocker push registry.test/app:1\nsystemctl restart app.service\n";
        assert!(calls.starts_with("docker build --tag aforge-build-project .\n") && calls.ends_with(last), "{calls}");
        assert_eq!(held()["leases_needed"], json!([]));
    });
}

#[test]
fn a_release_goes_to_another_machine_over_ssh_and_is_rolled_back_there() {
    on_one_sandbox(|machine| {
        let Some(world) = World::around(machine) else { return };
        let (keys, site) = (world.path("keys"), world.path("the site"));
        machine.shell(&format!("ssh-keygen -qt ed25519 -N '' -f ~/key && cat ~/key.pub > {}", keys.display())).exits(0);
        let options = "-p 2222 -i ~/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
        add_program(machine, "ssh", &format!("exec /usr/bin/ssh {options} \"$@\""));
        let deploy = |text: &str, port: u16| {
            let (to, health) =
                (format!("root@api.example.test:{}", site.display()), format!("http://api.example.test:{port}/"));
            machine.write(
                "aforge.toml",
                format!(
                    "[deploy]\nsource = 'build'\nto = '{to}'\nhealth = '{health}'\nhealth_tries = 1\naudit = false"
                ),
            );
            machine.write("build/app.js", text);
            machine.run_approved(|| machine.aforge(&["deploy"]))
        };
        deploy("first", 80).exits(0);
        deploy("second", 81).exits(1).says("step health failed").says("rolled back");
        assert_eq!(std::fs::read_to_string(site.join("current/app.js")).unwrap(), "first");
    });
}
