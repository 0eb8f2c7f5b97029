//! Asks about a port or a socket on this machine at the moment that a command is refused it.
//!
//! The command does not wait, since programs try many services that they can do without. One that goes on running, as a dev
//! server does, is told of the ticket, and gets through as soon as that is approved.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Door;

/// A command that ends sooner than this after a refusal is told in its report instead.
const NOTICE_DELAY: Duration = Duration::from_secs(2);

/// What the gate says of one connection.
pub enum ServiceAnswer {
    Allowed,
    /// The first time, this has the words for the command's caller.
    Refused(Option<String>),
}

/// Takes a connection to `localhost:PORT`, or to a socket's path, through the gate. It never waits for a person.
pub type ServiceAuthorizer = Box<dyn FnMut(&str) -> ServiceAnswer + Send>;

/// Holds one run's authorizer, and what its caller has yet to be told.
#[derive(Default)]
pub(crate) struct LocalServices {
    pub authorizer: Option<ServiceAuthorizer>,
    /// Notices are written here. Without it, they wait.
    pub output: Option<File>,
    /// The run's broker is told of each service that is opened.
    pub door: Option<Arc<Door>>,
    notices: Vec<(Instant, String)>,
}

impl LocalServices {
    /// Says whether a person has opened `service`, and raises a ticket for it if none has been.
    pub(crate) fn permits(&mut self, service: &str) -> bool {
        match self.authorizer.as_mut().map(|authorize| authorize(service)) {
            Some(ServiceAnswer::Allowed) => {
                if let Some(door) = &self.door {
                    door.note_new_service();
                }
                return true;
            }
            Some(ServiceAnswer::Refused(Some(words))) => self.notices.push((Instant::now(), words)),
            _ => {}
        }
        false
    }

    /// Writes the notices that are due.
    pub(crate) fn tick(&mut self) {
        let Some(output) = &mut self.output else { return };
        for (_, words) in self.notices.extract_if(.., |(refused, _)| refused.elapsed() > NOTICE_DELAY) {
            // The ticket is there whether or not anybody reads this.
            let _ = writeln!(output, "aforge: refused: {}", words.escape_debug());
        }
    }
}
