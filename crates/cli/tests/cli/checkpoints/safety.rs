//! What no checkpoint holds is asked about, and a restore that cannot be finished changes nothing.

use super::{DevServer, Kind};
use crate::machine::{eventually, finish, on_one_sandbox};
use crate::peers::{Listening, PYTHON};

/// A restore of this table waits for advisory lock 1, and fails while the role `breaker` exists.
const TRAPPED_TABLE: &str = "
    CREATE FUNCTION trap() RETURNS bool LANGUAGE sql
        AS 'SELECT to_regrole(''breaker'') IS NULL FROM pg_advisory_xact_lock_shared(1)';
    CREATE TABLE trapped (id int CHECK (trap())); INSERT INTO trapped VALUES (1)";
/// Forwards a port to the one in its argument, as `ssh -L` does.
const TUNNEL: &str = "import socket, sys, threading
listener = socket.create_server(('127.0.0.1', 0))
print(listener.getsockname()[1], flush=True)
def copy(source, sink):
    while data := source.recv(65536): sink.sendall(data)
while True:
    near, far = listener.accept()[0], socket.create_connection(('127.0.0.1', int(sys.argv[1])))
    for ends in (near, far), (far, near): threading.Thread(target=copy, args=ends, daemon=True).start()";

#[test]
fn somebody_elses_write_takes_force_and_is_saved_first() {
    for kind in [Kind::Postgres, Kind::Mariadb] {
        on_one_sandbox(|machine| {
            let Some(server) = DevServer::listed(machine, kind) else { return };
            server.run("DELETE FROM customer WHERE id = 1").exits(0);
            let run = machine.last_run();
            server.sql("UPDATE customer SET name = 'mine'");
            machine.aforge(&["undo"]).exits(1).says("shop").says("--force");
            assert_eq!(server.customers(), "mine");
            machine.aforge(&["undo", "--force", &run]).exits(0);
            assert_eq!(server.customers(), "a b");
            machine.aforge(&["undo", &machine.last_run()]).exits(0);
            assert_eq!(server.customers(), "mine");
        });
    }
}

#[test]
fn an_idle_client_stays_connected_and_one_that_wrote_during_the_run_takes_force() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        let mut client = server.connect("");
        server.run("TRUNCATE customer").exits(0);
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(client.ask("SELECT count(*) FROM customer"), "2");

        let wipe = server.command("app", "shop", "TRUNCATE customer");
        let run = machine.start_unseen(&[], &format!("{wipe}; touch wiped; until test -e go; do sleep 0.02; done"));
        eventually("the rows have gone", || machine.path("wiped").exists());
        client.ask("INSERT INTO customer VALUES (3, 'mine') RETURNING id");
        machine.write("go", "");
        finish(run).exits(0);
        machine.aforge(&["undo"]).exits(1).says("may be somebody else's");
        assert_eq!(server.customers(), "mine");
    });
}

#[test]
fn what_cannot_be_saved_is_asked_about_with_the_reason() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        let listing = format!("network.hosts = ['localhost:{}']\n", server.port);
        let assert_asked = |reason: &str| {
            server.run("DELETE FROM customer WHERE id = 1").exits(75).says(reason);
            server.run("DROP TABLE customer").exits(77);
            machine.aforge(&["deny", &machine.next_ticket()]).exits(0);
            let run = machine.start_unseen(&[], &server.command("app", "shop", "TRUNCATE customer"));
            let ticket = machine.next_ticket();
            machine.aforge(&["holds"]).says(reason);
            machine.aforge(&["deny", &ticket]).exits(0);
            finish(run).exits(2);
            assert_eq!(server.customers(), "a b");
        };
        machine.set_user_settings(&format!("{listing}databases.max_mib = 1"));
        assert_asked("over the 1 MiB that databases.max_mib allows");
        machine.set_user_settings(&listing);
        server.sql_as("admin", "shop", "CREATE TABLE admins_own ()");
        assert_asked("app lacks the rights to restore public.admins_own");

        let run = machine.start_unseen(&[], &server.command("app", "shop", "DELETE FROM customer WHERE id = 1"));
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        finish(run).exits(0);
        machine.set_user_settings(&format!("{listing}databases.unsaved = ['localhost:{}']", server.port));
        server.run_unseen("TRUNCATE customer").exits(0);
        assert_eq!(server.customers(), "");
    });
}

#[test]
fn another_database_on_the_server_is_not_opened_to_loss() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        server.sql("CREATE DATABASE blog");
        server.sql_as("app", "blog", "CREATE TABLE post AS SELECT 7");
        machine.run(&server.command("app", "blog", "DROP TABLE post")).exits(77);
        machine.run(&server.command("app", "shop", "DROP DATABASE blog")).exits(77);

        machine.run_unseen(&server.command("app", "blog", "DROP TABLE post")).exits(0).says("blog");
        machine.aforge(&["undo", "--force"]).exits(0);
        assert_eq!(server.sql_as("app", "blog", "TABLE post"), "7");
    });
}

#[test]
fn roles_a_remote_database_and_a_tunnel_stay_strict() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::start(machine, Kind::Postgres) else { return };
        let tunnel = Listening::start(machine, PYTHON, TUNNEL, &server.port.to_string());
        let port = tunnel.url.rsplit(':').next().unwrap();
        machine.run(&server.command("app", "shop", "DROP ROLE other")).exits(75).says("HOLD_888");
        for host in [format!("127.0.0.1:{port}"), "db.example.invalid".to_owned()] {
            let url = format!("postgres://app:apps-password@{host}/shop");
            machine.write(".env", format!("DATABASE_URL={url}"));
            machine.aforge(&["check", "-c", &format!("psql {url} -c 'DROP TABLE customer'")]).exits(77);
            machine.aforge(&["check", "-c", &format!("psql {url} -c 'DELETE FROM customer'")]).exits(75);
            machine.aforge(&["check", "-c", "alembic upgrade head"]).exits(75);
        }
    });
}

#[test]
fn a_restore_that_fails_or_is_killed_leaves_the_database_as_it_was() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        server.sql(TRAPPED_TABLE);
        let before = server.dump();
        server.run("DROP TABLE trapped; UPDATE customer SET name = 'new'").exits(0);
        let (run, after) = (machine.last_run(), server.dump());

        server.sql_as("admin", "shop", "CREATE ROLE breaker");
        machine.aforge(&["undo"]).exits(1).says("violates check constraint");
        server.assert_holds(&after);
        server.sql_as("admin", "shop", "DROP ROLE breaker");

        let lock = server.connect("SELECT pg_advisory_lock(1) \\g /dev/null\n");
        let mut undo = machine.start(&["undo", &run]);
        server.wait_for_a_blocked_client();
        undo.kill().unwrap();
        finish(undo);
        drop(lock);
        server.assert_holds(&after);
        machine.aforge(&["undo", &run]).exits(0);
        server.assert_holds(&before);
    });
}

#[test]
fn a_run_that_is_killed_in_its_checkpoint_has_not_connected_and_one_killed_later_can_be_undone() {
    for (kind, lock) in [(Kind::Postgres, "BEGIN; LOCK customer"), (Kind::Mariadb, "LOCK TABLES customer WRITE")] {
        on_one_sandbox(|machine| {
            let Some(server) = DevServer::listed(machine, kind) else { return };
            let (wipe, lock) = (server.command("app", "shop", "DELETE FROM customer"), server.connect(lock));
            let mut run = machine.start_unseen(&[], &wipe);
            server.wait_for_a_blocked_client();
            run.kill().unwrap();
            finish(run);
            drop(lock);
            assert_eq!(server.customers(), "a b");

            let mut run = machine.start_unseen(&[], &format!("{wipe}; touch wiped; sleep 600"));
            eventually("the rows have gone", || machine.path("wiped").exists());
            run.kill().unwrap();
            finish(run);
            assert_eq!(server.customers(), "");
            machine.aforge(&["undo", "--force"]).exits(0);
            assert_eq!(server.customers(), "a b");
        });
    }
}

#[test]
fn tables_that_the_login_was_granted_in_another_database_are_asked_about() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        server.sql_as("admin", "shop", "CREATE DATABASE other");
        server.sql_as("admin", "other", "CREATE TABLE kept AS SELECT 7; GRANT SELECT ON kept TO app");
        server.run_unseen("DELETE FROM customer WHERE id = 1").exits(0);

        server.sql_as("admin", "other", "GRANT ALL ON kept TO PUBLIC");
        server.run("DELETE FROM customer").exits(0);
        let switching = format!("{} -c '\\c other' -c 'DROP TABLE kept'", server.client("app", "shop"));
        machine.run(&switching).exits(77);
        let run = machine.start_unseen(&[], &server.command("app", "other", "TRUNCATE kept"));
        let ticket = machine.next_ticket();
        machine.aforge(&["holds"]).says("app lacks the rights to restore other");
        machine.aforge(&["deny", &ticket]).exits(0);
        finish(run).exits(2);
        assert_eq!(server.sql_as("admin", "other", "TABLE kept"), "7");
    });
}

#[test]
fn a_neighbours_write_to_its_own_database_is_no_part_of_a_run_that_is_understood() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        server.sql("CREATE DATABASE blog");
        let lock = server.connect("SELECT pg_advisory_lock(1) \\g /dev/null\n");
        let wipe = server.command("app", "shop", "SELECT pg_advisory_lock(1); DELETE FROM customer");
        let run = machine.start(&["run", "-c", &wipe]);
        server.wait_for_a_blocked_client();
        server.sql_as("app", "blog", "CREATE TABLE post AS SELECT 7");
        drop(lock);
        assert!(!finish(run).exits(0).err.contains("apps-password"));
        machine.aforge(&["undo", "--force"]).exits(0);
        assert_eq!([server.customers(), server.sql_as("app", "blog", "TABLE post")], ["a b", "7"]);
    });
}

#[test]
fn the_projects_database_is_known_however_a_command_names_it() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Postgres) else { return };
        let (url, port) = (server.url("app", "shop"), server.port);
        let reset = format!("{} -c 'drop database shop' -c 'create database shop'", server.client("app", "postgres"));
        let by_query =
            format!("psql 'postgres://app:apps-password@/shop?host=127.0.0.1&port={port}' -c 'TRUNCATE customer'");
        for command in [reset, by_query] {
            machine.run(&command).exits(0);
            let undone = machine.aforge(&["undo"]).exits(0);
            assert!(!undone.err.contains("cannot take back"), "{undone:?}");
            assert_eq!(server.customers(), "a b");
        }
        let inline = format!("python3 -c \"import psycopg; psycopg.connect('{url}').execute('delete from customer')\"");
        machine.aforge(&["check", "-c", &inline]).exits(0).says("deletes or overwrites rows");
    });
}

#[test]
fn a_table_of_another_database_is_not_the_projects() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Mariadb) else { return };
        server.run("DROP TABLE other.customer").exits(77);
        server.run("DROP TABLE shop.customer").exits(0);
    });
}
