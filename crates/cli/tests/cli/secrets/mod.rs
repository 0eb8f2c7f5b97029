//! Secrets stay in: out of output, requests, pushes and aforge's own state.

mod canary;
mod home;
mod output;
mod pushes;
mod read_rules;
mod requests;
mod variables;

use crate::machine::{Done, Machine};

/// This is the value of `APP_SECRET` in the project's `.env`.
const VALUE: &str = "k7Qv/9xLm+2Rt5Zp8w";
const MASK: &str = "[masked:APP_SECRET]";

fn plant(machine: &Machine) {
    machine.write(".env", format!("PORT=3000\nAPP_SECRET={VALUE}\n"));
}

fn set_variable(machine: &Machine, name: &'static str, value: &str) {
    machine.variables.borrow_mut().push((name, value.to_owned()));
}

/// The token is made here, so that no scanner finds one in this file.
fn github_token() -> String {
    format!("ghp_{}", "a1B2c3".repeat(6))
}

impl Done {
    #[track_caller]
    fn hides(self, value: &str) -> Self {
        assert!(!self.out.contains(value) && !self.err.contains(value), "{value:?} is in {self:#?}");
        self
    }
}
