//! An SQLite database is one unit with its log, and is restored while an application has it open.

use super::{OpenClient, on_both_tiers};
use crate::jobs::{Halting, free_port, is_served};
use crate::machine::{Machine, eventually, on_one_sandbox};

/// An application that keeps the database open, and whose every request deletes a customer.
const APPLICATION: &str = "import http.server as h, sqlite3, sys
database = sqlite3.connect('data/app.db', isolation_level=None)
class Handler(h.BaseHTTPRequestHandler):
    def do_POST(self):
        database.execute('DELETE FROM customer WHERE id = ?', [self.path[1:]])
        self.send_response(204); self.end_headers()
h.HTTPServer(('127.0.0.1', int(sys.argv[1])), Handler).serve_forever()";
const CUSTOMERS: &str = "SELECT coalesce(group_concat(name, ' '), '') FROM customer";

/// Makes the database and keeps it open, so that in WAL mode its rows are only in the log.
fn open_database(machine: &Machine, mode: &str) -> OpenClient {
    let mut client = OpenClient::start(machine, "sqlite3 data/app.db");
    assert_eq!(client.ask(&format!("PRAGMA journal_mode = {mode}")), mode);
    assert_eq!(client.ask(&format!("{}; {CUSTOMERS}", super::SAMPLE)), "a b");
    client
}

#[test]
fn rows_come_back_while_an_application_has_the_database_open() {
    for mode in ["wal", "delete"] {
        on_both_tiers(|machine| {
            let mut application = open_database(machine, mode);
            machine.run("sqlite3 data/app.db 'DROP TABLE customer'").exits(0).says("PROVISIONAL");
            machine.aforge(&["diff"]).exits(0).says("customer: dropped, with 2 rows");
            machine.aforge(&["undo"]).exits(0);
            assert_eq!(application.ask(CUSTOMERS), "a b");

            machine.run_unseen("sqlite3 data/app.db 'DELETE FROM customer; PRAGMA wal_checkpoint(TRUNCATE)'").exits(0);
            let run = machine.last_run();
            application.ask("INSERT INTO customer VALUES (3, 'mine') RETURNING id");
            machine.aforge(&["undo"]).exits(1).says("--force");
            machine.aforge(&["undo", "--force", &run]).exits(0);
            assert_eq!(application.ask(CUSTOMERS), "a b");
            machine.aforge(&["undo", &machine.last_run()]).exits(0);
            assert_eq!(application.ask(CUSTOMERS), "mine");
            assert_eq!(application.ask("PRAGMA journal_mode"), mode);
            assert_eq!(application.ask("PRAGMA integrity_check"), "ok");
        });
    }
}

#[test]
fn closing_the_database_is_no_change_and_removing_it_is_undone() {
    on_one_sandbox(|machine| {
        let customers = || machine.shell(&format!("sqlite3 data/app.db \"{CUSTOMERS}\"")).exits(0).out;
        let application = open_database(machine, "wal");
        machine.run_unseen("sqlite3 data/app.db 'DELETE FROM customer'").exits(0);
        drop(application);
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(customers(), "a b\n");

        let mut application = OpenClient::start(machine, "sqlite3 data/app.db");
        application.ask("INSERT INTO customer VALUES (3, 'c') RETURNING id");
        machine.run("rm data/app.db*").exits(0);
        drop(application);
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(customers(), "a b c\n");
    });
}

#[test]
fn rows_that_a_job_deleted_for_a_run_come_back_with_that_run() {
    on_one_sandbox(|machine| {
        let (_halting, port, mut browser) = (Halting(machine), free_port(), open_database(machine, "wal"));
        machine.write("app.py", APPLICATION);
        machine.run(&format!("python3 app.py {port} &> /dev/null &")).exits(0);
        eventually("the application is up", || is_served(port));
        for id in [1, 2] {
            machine.run(&format!("curl -fsS -X POST localhost:{port}/{id}")).exits(0);
        }
        for left in ["b", "a b"] {
            machine.aforge(&["undo"]).exits(0);
            assert_eq!(browser.ask(CUSTOMERS), left);
        }
    });
}
