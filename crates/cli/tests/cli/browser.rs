//! Runs the scripts that drive a real browser.

use crate::machine::{Machine, finish, lacks};
use crate::peers::installed;

pub(crate) struct Browser<'a> {
    machine: &'a Machine,
    peers: String,
}

impl<'a> Browser<'a> {
    /// Says what is missing, and returns `None`, on a machine that lacks Chromium or its driver.
    pub(crate) fn find(machine: &'a Machine) -> Option<Self> {
        let peers = installed()?;
        if machine.shell("which chromium").status != 0 {
            lacks("Chromium");
            return None;
        }
        Some(Self { machine, peers })
    }

    /// The script must succeed. With `AFORGE_TEST_PICTURES`, its last argument is that folder, for screenshots.
    pub(crate) fn drive(&self, script: &str, arguments: &[&str]) {
        let Self { machine, peers } = self;
        machine.write("~/browser.cjs", script);
        let mut node = machine.command(&format!("{peers}/bin/node"));
        node.arg(machine.path("~/browser.cjs")).args(arguments).args(std::env::var_os("AFORGE_TEST_PICTURES"));
        finish(node.env("NODE_PATH", format!("{peers}/node_modules")).spawn().unwrap()).exits(0);
    }
}
