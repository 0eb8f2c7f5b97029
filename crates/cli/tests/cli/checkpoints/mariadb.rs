//! What a checkpoint of MariaDB holds.

use super::{DevServer, Kind, on_both_tiers};
use crate::machine::on_one_sandbox;

const RICH_SCHEMA: &str = r"
    CREATE TABLE `it's ``odd` (
        id int AUTO_INCREMENT PRIMARY KEY, customer int REFERENCES customer (id), note text CHARACTER SET utf8mb4, bytes blob);
    INSERT INTO `it's ``odd` VALUES (5, 1, _utf8mb4 '),(\';\n😀', x'00ff'), (6, 2, '', NULL);
    CREATE TABLE plain (id int) ENGINE MyISAM; INSERT INTO plain VALUES (1);
    CREATE VIEW names AS SELECT name FROM customer; CREATE SEQUENCE numbers;
    CREATE TRIGGER counted AFTER INSERT ON customer FOR EACH ROW INSERT INTO plain VALUES (NEW.id);
    CREATE PROCEDURE tidy() DELETE FROM plain; CREATE EVENT nightly ON SCHEDULE EVERY 1 DAY DO CALL tidy()";

#[test]
fn every_kind_of_object_comes_back() {
    on_both_tiers(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Mariadb) else { return };
        server.sql(RICH_SCHEMA);
        let before = server.dump();
        server
            .run("DROP VIEW names; TRUNCATE plain; DELETE FROM `it's ``odd` WHERE id = 6")
            .exits(0)
            .says("PROVISIONAL");
        machine.aforge(&["diff"]).exits(0).says("it's `odd: from 2 to 1 row").says("plain: from 1 to 0 rows");
        machine.aforge(&["undo"]).exits(0);
        server.assert_holds(&before);

        for wipe in ["DROP DATABASE shop", "DROP DATABASE shop; CREATE DATABASE shop; CREATE TABLE shop.other (id int)"]
        {
            server.run_unseen(wipe).exits(0);
            machine.aforge(&["undo"]).exits(0);
            server.assert_holds(&before);
        }
    });
}

#[test]
fn a_restore_that_a_client_blocks_changes_nothing() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::listed(machine, Kind::Mariadb) else { return };
        server.run("DELETE FROM customer WHERE id = 1").exits(0);
        let (run, after) = (machine.last_run(), server.dump());
        let reader = server.connect("BEGIN; DO (SELECT count(*) FROM customer)");
        machine.aforge(&["undo"]).exits(1).says("Lock wait timeout");
        drop(reader);
        server.assert_holds(&after);
        machine.aforge(&["undo", &run]).exits(0);
        assert_eq!(server.customers(), "a b");
    });
}
