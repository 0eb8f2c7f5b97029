//! What a checkpoint of PostgreSQL holds, and which commands it frees.

use serde_json::json;

use super::{DevServer, Kind, kept_files, on_both_tiers};
use crate::jobs::{Halting, free_port, is_served};
use crate::machine::{eventually, on_one_sandbox};
use crate::plans::{run_plan, write_plan};
use crate::refusals::follow_hint;

/// One of each kind of thing that an application keeps in its database.
const RICH_SCHEMA: &str = r#"
    CREATE EXTENSION citext; CREATE EXTENSION pg_trgm;
    CREATE SCHEMA "odd schema"; COMMENT ON SCHEMA "odd schema" IS 'x';
    CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN positive AS int CHECK (VALUE > 0);
    CREATE TYPE pair AS (a int, b text); CREATE TYPE span AS RANGE (subtype = float8);
    CREATE TABLE "odd schema"."it's ""odd""" (
        id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, customer int REFERENCES customer, mail citext, how mood,
        amount positive, twice int GENERATED ALWAYS AS (amount * 2) STORED, bytes bytea);
    INSERT INTO "odd schema"."it's ""odd""" (customer, mail, how, amount, bytes)
        VALUES (1, E'\\.\n-- Name: x; Type: TABLE; Schema: public; Owner: é', 'glad', 3, '\x00ff');
    CREATE TABLE event (day date, id serial) PARTITION BY RANGE (day);
    CREATE TABLE old_event PARTITION OF event DEFAULT; INSERT INTO event VALUES ('2020-01-01');
    CREATE INDEX ON customer USING gin (name gin_trgm_ops); CREATE STATISTICS linked ON id, name FROM customer;
    CREATE VIEW names AS SELECT name FROM customer; CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM customer;
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RETURN NEW;
END $$;
    CREATE PROCEDURE tidy() LANGUAGE plpgsql AS $$
BEGIN
COMMIT;
END $$;
    CREATE AGGREGATE joined (text) (sfunc = textcat, stype = text);
    CREATE TRIGGER stamped BEFORE INSERT ON customer FOR EACH ROW EXECUTE FUNCTION stamp();
    ALTER TABLE customer ENABLE ROW LEVEL SECURITY; CREATE POLICY everyone ON customer USING (true);
    GRANT SELECT ON customer TO PUBLIC; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC;
    ALTER DATABASE shop SET timezone = 'Asia/Tokyo'; COMMENT ON DATABASE shop IS 'the shop';
    SELECT lo_from_bytea(0, 'large')"#;
const WIPE: &str = r#"
    DROP SCHEMA public, "odd schema" CASCADE; CREATE SCHEMA public; CREATE TABLE other (id serial);
    GRANT ALL ON SCHEMA public TO PUBLIC; ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON SEQUENCES TO PUBLIC;
    ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
    SELECT lo_unlink(oid) FROM pg_largeobject_metadata; ALTER DATABASE shop SET work_mem = '1MB'"#;
/// An application whose every request deletes a customer.
const APPLICATION: &str = "import http.server as h, subprocess, sys
class Handler(h.BaseHTTPRequestHandler):
    def do_POST(self):
        subprocess.run(['psql', '-Xq', sys.argv[2], '-c', 'DELETE FROM customer WHERE id = ' + self.path[1:]], check=True)
        self.send_response(204); self.end_headers()
h.HTTPServer(('127.0.0.1', int(sys.argv[1])), Handler).serve_forever()";

#[test]
fn one_ticket_opens_the_server_and_then_a_wipe_runs_and_is_undone() {
    on_both_tiers(|machine| {
        let Some(server) = DevServer::start(machine, Kind::Postgres) else { return };
        let refused = server.run("TRUNCATE customer").exits(75).says("outside the sandbox");
        assert_eq!(server.customers(), "a b");
        follow_hint(machine, &refused, &["--always"]).exits(0);

        server.run("DROP TABLE customer").exits(0).says("PROVISIONAL");
        machine.aforge(&["diff"]).exits(0).says("customer: dropped, with 2 rows");
        machine.aforge(&["undo", "--dry-run"]).exits(0).says("customer: created, with 2 rows");
        machine.aforge(&["undo"]).exits(0).says("the database");
        assert_eq!(server.customers(), "a b");

        server
            .run_unseen("DELETE FROM customer WHERE id = 1; ALTER TABLE customer ADD age int")
            .exits(0)
            .says("aforge undo");
        machine.aforge(&["diff"]).exits(0).says("customer: schema changed, from 2 to 1 row");
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(server.customers(), "a b");
        machine.aforge(&["undo", &machine.last_run()]).exits(0);
        assert_eq!((server.customers(), machine.open_tickets()), ("b".to_owned(), vec![]));
    });
}

#[test]
fn every_kind_of_object_comes_back_for_an_owner_and_for_a_superuser() {
    for user in ["app", "admin"] {
        on_one_sandbox(|machine| {
            let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
            server.name_in_project(user);
            server.sql(RICH_SCHEMA);
            let before = server.dump();
            machine.run_unseen(&server.command(user, "shop", WIPE)).exits(0);
            assert_ne!(server.dump(), before);
            machine.aforge(&["undo"]).exits(0);
            server.assert_holds(&before);

            machine.run_unseen(&server.command(user, "postgres", "DROP DATABASE shop")).exits(0);
            machine.aforge(&["undo"]).exits(0);
            server.assert_holds(&before);
        });
    }
}

#[test]
fn a_session_is_undone_with_its_files_and_a_database_that_it_made() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        let before = (machine.tree(), server.dump());
        for statement in ["INSERT INTO customer VALUES (3, 'c')", "CREATE DATABASE shop_test", "TRUNCATE customer"] {
            machine.write("~/step.sh", server.command("app", "shop", statement));
            machine
                .run_as("night", "echo more >> README.md; python3 -c 'import os; os.system(\"sh ~/step.sh\")'")
                .exits(0);
        }
        assert_eq!(server.customers(), "");
        machine.aforge(&["undo", "--session", "--path", "README.md"]).exits(0);
        assert_eq!(server.customers(), "");
        machine.aforge(&["undo", "--session"]).exits(0);
        assert_eq!((machine.tree(), server.dump()), before);
        assert_eq!(server.sql("SELECT count(*) FROM pg_database WHERE datname = 'shop_test'"), "0");
    });
}

#[test]
fn rows_that_a_job_deleted_for_a_run_come_back_with_that_run() {
    on_both_tiers(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        let (_halting, port) = (Halting(machine), free_port());
        machine.write("app.py", APPLICATION);
        machine.shell("ln -s /usr/bin/python3 ~/serve").exits(0);
        machine.run(&format!("~/serve app.py {port} {} &> /dev/null &", server.url("app", "shop"))).exits(0);
        eventually("the application is up", || is_served(port));

        machine.run(&format!("curl -fsS -X POST localhost:{port}/1")).exits(0).says("aforge undo");
        machine.run_unseen(&format!("curl -fsS -X POST localhost:{port}/2")).exits(0);
        assert_eq!(server.customers(), "");
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(server.customers(), "b");
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(server.customers(), "a b");
    });
}

#[test]
fn a_server_that_a_job_runs_needs_no_ticket_and_is_undone() {
    on_both_tiers(|machine| {
        let (_halting, port) = (Halting(machine), free_port());
        let folder = machine.shell("ls -d /usr/lib/postgresql/*/bin | tail -n 1").out;
        let (folder, psql) = (folder.trim(), format!("psql -XqAt -h 127.0.0.1 -p {port} -U me postgres -c"));
        machine.run(&format!("{folder}/initdb -N -U me -A trust .pg")).exits(0);
        machine.run(&format!("{folder}/postgres -D .pg -p {port} -k '' -F &> /dev/null &")).exits(0);
        eventually("the server is up", || machine.shell(&format!("{psql} 'SELECT 1'")).status == 0);

        machine.run(&format!("{psql} 'CREATE TABLE t AS SELECT 7'")).exits(0);
        machine.run(&format!("{psql} 'DROP TABLE t'")).exits(0).says("PROVISIONAL");
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(machine.shell(&format!("{psql} 'TABLE t'")).exits(0).out, "7\n");
    });
}

#[test]
fn a_plan_that_fails_rolls_the_database_back() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        let step = |statement| server.command("app", "shop", statement);
        let steps = json!([
            {"name": "migrate", "run": step("ALTER TABLE customer DROP name")},
            {"name": "seed", "needs": ["migrate"], "run": format!("touch made; {}", step("DELETE FROM customer"))},
            {"name": "test", "needs": ["seed"], "run": "false"},
        ]);
        write_plan(machine, steps);
        run_plan(machine, &[]).exits(1).says("rolled back");
        assert_eq!((server.customers(), machine.path("made").exists()), ("a b".to_owned(), false));
    });
}

#[test]
fn an_unchanged_database_is_not_dumped_again_and_gc_drops_its_checkpoints() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        machine.run_unseen("true").exits(0);
        assert_eq!(kept_files(machine), [""; 0]);
        server.sql_as("admin", "shop", "ALTER DATABASE shop SET log_statement = 'all'");
        let dumps = || machine.read("~/pg/log").matches("COPY public.customer").count();

        for _ in 0..3 {
            server.run_unseen("SELECT 1").exits(0);
        }
        assert_eq!(dumps(), 1);
        server.sql("INSERT INTO customer VALUES (3, 'c')");
        server.run_unseen("TRUNCATE customer").exits(0);
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(server.customers(), "a b c");

        assert!(!kept_files(machine).is_empty());
        machine.aforge(&["gc", "--days", "0"]).exits(0);
        assert_eq!(kept_files(machine), [""; 0]);
        server.run_unseen("TRUNCATE customer").exits(0);
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(server.customers(), "a b c");
    });
}

#[test]
fn undoing_a_turn_takes_back_its_rows_and_keeps_those_of_the_turn_before() {
    on_both_tiers(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        let run = |statements: &str| machine.run_as("night", &server.command("app", "shop", statements)).exits(0);
        crate::sessions::prompt(machine, "night", "Add a customer");
        run("INSERT INTO customer VALUES (3, 'c')");
        crate::sessions::prompt(machine, "night", "Clear them out");
        run("DELETE FROM customer WHERE id = 1");
        machine.run_as("night", "rm README.md").exits(0);
        run("TRUNCATE customer");

        machine.aforge(&["undo", "--turn"]).exits(0).says("turn 2");
        assert_eq!((server.customers().as_str(), machine.read("README.md").as_str()), ("a b c", "readme\n"));
    });
}
