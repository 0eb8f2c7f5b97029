//! Django and Sequelize migrate, test and wipe with default settings, and each step is undone.

use super::{DevServer, Kind};
use crate::machine::{Machine, lacks, on_one_sandbox};
use crate::refusals::follow_hint;

const DJANGO_SETTINGS: &str = "
DATABASES = {
    'default': {
        'ENGINE': 'django.db.backends.postgresql',
        'NAME': 'shop',
        'USER': 'app',
        'PASSWORD': 'apps-password',
        'HOST': '127.0.0.1',
        'PORT': 'THE_PORT',
    }
}
";
const DJANGO_TEST: &str = "from django.contrib.auth.models import Group
from django.test import TestCase
class Groups(TestCase):
    def test_there_are_none(self):
        self.assertEqual(Group.objects.count(), 0)";
const SEQUELIZE_MIGRATION: &str = "module.exports = {
    up: (query, types) => query.createTable('orders', {id: {type: types.INTEGER, primaryKey: true}}),
    down: (query) => query.dropTable('orders'),
}";
/// This test falls back to the development database, and empties it.
const SEQUELIZE_TEST: &str = "const {Sequelize, INTEGER} = require('sequelize')
require('node:test')('starts empty', async () => {
    const database = new Sequelize(require('../config/config.json').development.url, {logging: false})
    database.define('order', {id: {type: INTEGER, primaryKey: true}})
    await database.sync({force: true})
    await database.close()
})";

/// Puts the ORMs on the path of every command.
fn has_orms(machine: &Machine) -> bool {
    let Ok(folder) = std::env::var("AFORGE_TEST_ORMS") else {
        lacks("Django and Sequelize; run scripts/test");
        return false;
    };
    let path = machine.shell("echo -n $PATH").out;
    machine.variables.borrow_mut().push(("PATH", format!("{folder}/bin:{folder}/node_modules/.bin:{path}")));
    machine.shell(&format!("ln -s {folder}/node_modules node_modules")).exits(0);
    true
}

#[test]
fn django_on_postgres() {
    on_one_sandbox(|machine| {
        let Some(server) = DevServer::start(machine, Kind::Postgres).filter(|_| has_orms(machine)) else { return };
        machine.shell("rm .env; django-admin startproject site_ .").exits(0);
        let settings = machine.read("site_/settings.py");
        let (start, end) = (settings.find("DATABASES").unwrap(), settings.find("# Password validation").unwrap());
        let databases = DJANGO_SETTINGS.replace("THE_PORT", &server.port.to_string());
        machine.write("site_/settings.py", [&settings[..start], &databases, &settings[end..]].concat());
        machine.write("site_/tests.py", DJANGO_TEST);
        let empty = server.dump();

        follow_hint(machine, &machine.run("python manage.py migrate").exits(75), &["--always"]).exits(0);
        machine.run("python manage.py migrate").exits(0).says("PROVISIONAL");
        machine.aforge(&["diff"]).says("auth_group: created, with 0 rows");
        machine.aforge(&["undo"]).exits(0);
        server.assert_holds(&empty);

        machine.run("python manage.py migrate").exits(0);
        server.sql("INSERT INTO auth_group (name) VALUES ('mine')");
        let migrated = server.dump();
        let tested = machine.run("python manage.py test").exits(0).says("Ran 1 test");
        assert!(!tested.err.contains("aforge:"), "{tested:#?}");
        for wipe in ["flush --no-input", "migrate auth zero"] {
            machine.run(&format!("python manage.py {wipe}")).exits(0).says("PROVISIONAL");
            assert_ne!(server.dump(), migrated);
            machine.aforge(&["undo"]).exits(0);
            server.assert_holds(&migrated);
        }
        assert_eq!(machine.open_tickets(), [""; 0]);
    });
}

#[test]
fn django_on_sqlite() {
    on_one_sandbox(|machine| {
        if !has_orms(machine) {
            return;
        }
        machine.shell("django-admin startproject site_ .").exits(0);
        machine.run("python manage.py migrate").exits(0);
        machine.shell("sqlite3 db.sqlite3 \"INSERT INTO auth_group (name) VALUES ('mine')\"").exits(0);
        machine.run("python manage.py flush --no-input").exits(0).says("PROVISIONAL");
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(machine.shell("sqlite3 db.sqlite3 'SELECT name FROM auth_group'").out, "mine\n");
    });
}

#[test]
fn sequelize_on_postgres_and_mariadb() {
    for kind in [Kind::Postgres, Kind::Mariadb] {
        on_one_sandbox(|machine| {
            let Some(server) = DevServer::start(machine, kind).filter(|_| has_orms(machine)) else { return };
            machine.write(
                "config/config.json",
                format!(r#"{{"development": {{"url": "{}"}}}}"#, server.url("app", "shop")),
            );
            machine.write("migrations/1-orders.js", SEQUELIZE_MIGRATION);
            machine.write("test/orders.test.js", SEQUELIZE_TEST);

            follow_hint(machine, &machine.run("node --test test/orders.test.js").exits(1), &["--always"]).exits(0);
            machine.run("sequelize db:migrate").exits(0).says("PROVISIONAL");
            server.sql("INSERT INTO orders VALUES (7)");
            let migrated = server.dump();
            for wipe in ["node --test test/orders.test.js", "sequelize db:migrate:undo:all", "sequelize db:drop"] {
                machine.run(wipe).exits(0).says("aforge undo");
                assert_ne!(machine.shell(&server.command("app", "shop", "SELECT id FROM orders")).out, "7\n");
                machine.aforge(&["undo"]).exits(0);
                server.assert_holds(&migrated);
            }
            assert_eq!(machine.open_tickets(), [""; 0]);
        });
    }
}
