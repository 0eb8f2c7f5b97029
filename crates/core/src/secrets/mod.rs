//! The one set of rules that says what is secret, for the sandbox, the masker, the proxy and the push alike.
//!
//! A secret is known by its value, by its shape or by the name beside it. Only text that nobody edits, such as a
//! receipt, is masked by name, since `token=next_token` is as likely to be code.

mod colours;
mod files;
mod key_lines;
mod keys;
mod names;
mod restoring;
mod search;
mod shapes;
mod spellings;
mod stream;
mod text;

use std::path::PathBuf;

pub use self::files::{Assignment, secrets_in};
pub use self::key_lines::{KeyLines, lines_of_keys};
pub use self::names::{Service, is_secret_variable, may_be_secret, service_of_variable, url_passwords};
pub use self::restoring::{Restored, has_mask};
pub use self::search::{Found, PublicValues, Secrets};
pub use self::shapes::{shape_markers, token_hosts};
pub use self::stream::StreamMasker;
pub(crate) use self::text::masker_for;
pub use self::text::{mask_certain_secrets, mask_known_values, mask_secrets, remember_secrets};
use crate::{Digest, host_matches};

/// Every mask holds this text.
const MASK_START: &str = "[masked";
/// Every stand-in begins with this text.
pub const STAND_IN_START: &str = "aforge-stand-in-";

/// One value that must stay on this machine. It has no `Debug`, so that it cannot be logged by mistake.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret {
    /// The variable or the setting that holds it.
    pub name: String,
    pub value: String,
    /// The file that it is in. One from the environment has none.
    pub file: Option<PathBuf>,
    /// The hosts of its own service. None of them comes from a file that a command can write.
    pub hosts: Vec<String>,
    /// Whether it logs in to a package registry, which any code may read from.
    pub is_for_registry: bool,
}

impl Secret {
    /// Makes a secret whose service is what its name or its shape says, if either does.
    pub fn new(name: &str, value: &str, file: Option<PathBuf>) -> Self {
        let service = service_of_variable(name);
        let mut hosts: Vec<String> = token_hosts(value).map(str::to_owned).collect();
        hosts.extend(service.iter().flat_map(|service| service.hosts.split(' ')).map(str::to_owned));
        let is_for_registry = service.is_some_and(|service| service.is_registry);
        let is_plain = |c: &char| c.is_ascii_alphanumeric() || "_-.".contains(*c);
        let name = name.chars().filter(is_plain).take(64).collect();
        Self { name, value: value.to_owned(), file, hosts, is_for_registry }
    }

    /// Returns the text that a command gets in its place. Nothing of the value goes into it.
    pub fn stand_in(&self) -> String {
        let source = Digest::of_bytes(format!("{:?}{}{:?}", self.file, self.name, self.hosts).as_bytes());
        format!("{STAND_IN_START}{}-{}", self.name, source.as_str().get(..8).unwrap_or_default())
    }

    /// Says whether `host` is the secret's own service.
    pub fn belongs_to(&self, host: &str) -> bool {
        self.hosts.iter().any(|own| host_matches(own, host))
    }
}

#[cfg(test)]
mod tests;
