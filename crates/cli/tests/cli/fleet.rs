//! Several machines with one vault in PostgreSQL.

use serde_json::json;

use crate::database::{Postgres, sql};
use crate::machine::{Machine, eventually, finish, on_one_sandbox};
use crate::plans::{run_plan, write_plan};
use crate::served::{OPERATOR, Served, new_key};

const STATE: &str = ".local/state/aforge";

pub(crate) fn share(machine: &Machine, url: &str) {
    machine.variables.borrow_mut().push(("AFORGE_DATABASE_URL", url.to_owned()));
}

/// Another machine, with the first one's keys.
pub(crate) fn another_server(first: &Machine, url: &str) -> Machine {
    let other = Machine::ordinary("auto");
    drop(Served::with_key(first, &[], first.aforge(&["judge-key"]).exits(0).out));
    other.shell(&format!("mkdir -p ~/{STATE} && cp {}/{STATE}/*.key ~/{STATE}", first.home.display())).exits(0);
    share(&other, url);
    other
}

#[test]
fn a_vault_moves_with_its_proofs_tickets_and_plans_and_cannot_fork() {
    let Some(postgres) = Postgres::start() else { return };
    on_one_sandbox(|machine| {
        let held = "echo a >> ~/notes/a.md";
        write_plan(
            machine,
            (0..20)
                .map(|step| json!({"name": format!("s{step}"), "run": "test -e ready", "optional": step < 19}))
                .collect(),
        );
        run_plan(machine, &["--keep"]).exits(1);
        machine.approve(&machine.hold(held)).exits(0);
        let run = machine.last_receipt("intent")["id"].take();
        let prove = format!("aforge vault prove {}", run.as_str().unwrap());
        machine.shell(&format!("aforge vault checkpoint > ~/old && {prove} --checkpoint ~/old > ~/proof && aforge vault export > ~/export")).exits(0);

        share(machine, &postgres.pooled_url(&postgres.new_database()));
        machine.run("true").exits(125).says("aforge vault migrate");
        for _ in 0..2 {
            machine.aforge(&["vault", "migrate"]).exits(0).says("moved");
        }
        machine
            .shell(&format!("aforge vault export | cmp - ~/export && {prove} --checkpoint ~/old | cmp - ~/proof"))
            .exits(0);
        machine.run(held).exits(0);
        machine.run(held).exits(75);
        machine.write("ready", "");
        machine.aforge(&["plan", "resume"]).exits(0);
        machine.shell("aforge vault verify --checkpoint ~/old && aforge vault prove --since ~/old > ~/new && aforge vault verify ~/new").exits(0);
        let untold = |command| machine.shell(&format!("env -u AFORGE_DATABASE_URL aforge {command}"));
        untold("run -c 'touch unrecorded'").exits(125).says("has moved to PostgreSQL");
        for command in ["holds", "log", "actors", "actors remove ana"] {
            untold(command).exits(1).says("has moved to PostgreSQL");
        }
        untold("vault export | cmp - ~/export").exits(0).says("has moved to PostgreSQL");
        untold("halt").exits(1).says("this machine is halted");
        untold("resume").exits(1).says("the halt stays");

        let stranger = Machine::ordinary("auto");
        stranger.run("true").exits(0);
        share(&stranger, &machine.variables.borrow().last().unwrap().1);
        stranger.aforge(&["vault", "migrate"]).exits(1).says("another ledger");
        stranger.run("true").exits(125).says("a server that shares this vault");
    });
}

#[test]
fn a_url_means_what_it_does_to_libpq_and_a_shell_without_one_starts_no_second_ledger() {
    let Some(postgres) = Postgres::start() else { return };
    on_one_sandbox(|machine| {
        let (database, folder) = (postgres.new_database(), postgres.folder.display());
        let (url, root) = (postgres.url(&database), format!("{folder}/root.pem"));
        let (by_number, unnamed) = (url.replace("localhost", "127.0.0.1"), url.replace(":its-password", ""));
        let port = url.rsplit([':', '/']).nth(1).unwrap();
        machine.shell(&format!("umask 77; echo '*:*:{database}:app:its-password' > ~/passwords")).exits(0);
        for (variables, url) in [
            (String::new(), format!("{}?pgbouncer=true", postgres.pooled_url(&database))),
            (String::new(), format!("{by_number}?sslmode=require")),
            (String::new(), format!("{by_number}?sslmode=verify-ca&sslrootcert={root}")),
            (format!("SSL_CERT_FILE={root}"), format!("{url}?sslmode=verify-full")),
            ("PGPASSWORD=its-password".to_owned(), unnamed.clone()),
            ("PGPASSFILE=~/passwords".to_owned(), unnamed.clone()),
            (format!("PGHOST={folder} PGPORT={port} PGUSER=owner"), format!("postgresql:///{database}")),
            (
                format!("PGSSLROOTCERT={root}"),
                format!("{}?sslcert={folder}/client.pem&sslkey={folder}/client.key", unnamed.replace("app@", "owner@")),
            ),
        ] {
            machine.shell(&format!("{variables} AFORGE_DATABASE_URL='{url}' aforge run -c true")).exits(0);
        }
        for command in ["actors add ana", "run -c true"] {
            let done = machine.shell(&format!("AFORGE_DATABASE_URL= aforge {command}"));
            assert_ne!(done.says("vault is in PostgreSQL").status, 0);
        }
        machine.shell("test -e ~/.local/state/aforge/vault.db").exits(1);
        let set_up =
            format!("AFORGE_DATABASE_URL={} aforge vault setup", postgres.owners_url(&postgres.empty_database()));
        machine
            .shell(&format!("export AFORGE_HOME=~/new AFORGE_DATABASE_URL=; {set_up} && aforge actors add ana"))
            .exits(1)
            .says("is in PostgreSQL");
    });
}

#[test]
fn the_connection_is_checked_its_role_cannot_rewrite_and_no_command_sees_it() {
    let Some(postgres) = Postgres::start() else { return };
    on_one_sandbox(|machine| {
        share(machine, &postgres.url(&postgres.empty_database()));
        machine.run("true").exits(125).says("aforge vault setup");
        let (database, root) = (postgres.new_database(), postgres.folder.join("root.pem"));
        let (url, secure) = (postgres.url(&database), format!("?sslmode=verify-full&sslrootcert={}", root.display()));
        let refused = [
            format!("{url}?sslmode=verify-ca"),
            url.replace("localhost", "127.0.0.1") + &secure,
            url.replace("its-", "wrong-"),
        ];
        for url in refused {
            share(machine, &url);
            assert!(!machine.run("touch made").exits(125).says("cannot reach").err.contains("-password"));
        }
        assert!(!machine.path("made").exists());
        share(machine, &format!("{url}{secure}"));
        assert!(!machine.run_unseen("env").exits(0).out.contains("its-password"));
        machine.run("sleep 1 &").exits(0).says("left a background job");
        eventually("the job's end is recorded", || machine.receipts().last().unwrap()["kind"] == "job_ended");

        for change in ["UPDATE aforge.entries SET entry = ''", "DELETE FROM aforge.entries", "TRUNCATE aforge.entries"]
        {
            sql(&url, change).exits(1).says("permission denied");
            sql(&postgres.owners_url(&database), change).exits(1).says("append-only");
        }
        sql(&url, "DROP TRIGGER append_only ON aforge.entries").exits(1);
        sql(&postgres.owners_url(&database), "INSERT INTO aforge.formats VALUES (2)").exits(0);
        machine.run("true").exits(125).says("upgrade aforge");
    });
}

#[test]
fn a_ticket_and_a_halt_reach_every_machine_and_a_plan_stays_with_its_own() {
    let Some(postgres) = Postgres::start() else { return };
    on_one_sandbox(|first| {
        let url = postgres.pooled_url(&postgres.new_database());
        share(first, &url);
        let second = another_server(first, &url);
        let here = Served::start(first, &[]);
        let there = Served::with_key(&second, &[], here.key.clone());
        let session = here.call("arif_init", json!({"intent": "work"}))["session_token"].take();
        assert_eq!(there.call_as(session.as_str().unwrap(), "shell", json!({"command": "true"}))["exit_code"], 0);
        let held = here.shell("echo a >> ~/notes/a.md");
        assert_eq!(there.answer(OPERATOR, &held["ticket_id"], "APPROVE"), 200);
        assert_eq!(here.shell("echo a >> ~/notes/a.md")["exit_code"], 0);

        write_plan(first, json!([{"name": "a", "run": "touch begun; sleep 600"}]));
        let running = first.start(&["plan", "run", "../plan.json", "--json"]);
        eventually("it runs", || first.path("begun").exists());
        second.aforge(&["halt"]).exits(0);
        let plan = finish(running).exits(130).json_lines().remove(0);
        eventually("the server is halted", || here.shell("true")["status"] == "held");
        first.aforge(&["resume"]).exits(0);
        second.run("true").exits(0);
        let id = plan["id"].as_str().unwrap();
        second.aforge(&["plan", "status", id]).exits(0).says("interrupted");
        second.aforge(&["plan", "resume", id]).exits(1).says("another machine");
    });
}

#[test]
fn a_withdrawal_counts_across_a_rotation_and_a_scrape_reports_a_dead_database() {
    let Some(mut postgres) = Postgres::start() else { return };
    on_one_sandbox(|first| {
        let url = postgres.url(&postgres.new_database());
        share(first, &url);
        let (second, leaked) = (another_server(first, &url), new_key(first, "leaked", "full"));
        let there = Served::with_key(&second, &[], new_key(first, "kept", "full"));
        assert_eq!(there.ask(&leaked, "/jobs", None).0, 200);
        first.aforge(&["vault", "rotate"]).exits(0);
        first.aforge(&["actors", "remove", "leaked"]).exits(0);
        let added = new_key(first, "added", "full");
        assert_eq!([&added, &leaked].map(|key| there.ask(key, "/jobs", None).0), [401, 401]);
        let ledgers_key = "~/.local/state/aforge/vault.key";
        second.write(ledgers_key, std::fs::read(first.path(ledgers_key)).unwrap());
        assert_eq!([&added, &leaked].map(|key| there.ask(key, "/jobs", None).0), [200, 401]);

        postgres.order("kill");
        eventually("keys cannot be checked", || there.ask(&added, "/jobs", None).0 == 503);
        let scrape = format!("curl -sH 'authorization: Bearer {added}' {}/metrics", there.url);
        second.shell(&scrape).says("aforge_vault_up 0");
        postgres.order("start");
    });
}

#[test]
fn two_machines_add_up_their_refunds_and_compare_their_programs() {
    let Some(postgres) = Postgres::start() else { return };
    let (machine, url) = (Machine::ordinary("auto"), postgres.url(&postgres.new_database()));
    share(&machine, &url);
    let other = another_server(&machine, &url);
    let first = Served::start(&machine, &[]);
    let servers = [Served::with_key(&other, &[], first.key.clone()), first];
    let sealed = std::thread::scope(|scope| {
        let ask =
            |served| scope.spawn(move || Served::judge(served, "Refund $99 to customer C-1")["decision"] == "allow");
        let asking: Vec<_> = servers.iter().cycle().take(12).map(ask).collect();
        asking.into_iter().map(|thread| thread.join().unwrap()).filter(|is_sealed| *is_sealed).count()
    });
    assert_eq!(sealed, 3);
    eventually("each has seen the other", || {
        let drift = servers[0].ask(OPERATOR, "/operator/drift", None).1;
        drift["status"] == "aligned" && drift["other_servers"].as_array().is_some_and(|others| !others.is_empty())
    });
}
