//! The effects of letting a secret go where it does not go by itself.

use aforge_core::{Disclosure, EffectKind, Place};

use crate::walk::Walk;

impl Walk<'_> {
    pub(crate) fn disclosure(&mut self, what: &Disclosure) {
        match what {
            Disclosure::Variables(names) => {
                let detail = "would be given to the project's code, whose own files name it";
                let instead = "if this is denied, the code gets a stand-in; either answer is remembered";
                self.blaming(&names.join(", "), |walk| {
                    for name in names {
                        walk.read_secret(&format!("${name}"), Place::Nowhere, detail, instead);
                    }
                });
            }
            Disclosure::Request { name, host } => self.blaming(name, |walk| {
                let detail = format!("is a secret, and a request would carry it to {host}");
                let instead = "leave it out of the request, or list the host under network.hosts";
                walk.read_secret(&format!("{name} for {host}"), Place::Remote, &detail, instead);
                walk.emit(EffectKind::Send, host, Place::Remote).web = true;
            }),
            Disclosure::Push { secrets, remote } => self.blaming("git push", |walk| {
                let instead = "take it out of the commits, with `git commit --amend` or a rebase, and ignore its file";
                for secret in secrets {
                    walk.read_secret(
                        secret,
                        Place::Remote,
                        &format!("would send a secret to {remote}: {secret}"),
                        instead,
                    );
                }
            }),
        }
    }

    fn read_secret(&mut self, target: &str, place: Place, detail: &str, instead: &str) {
        self.explaining(detail, instead, |walk| _ = walk.emit(EffectKind::ReadSecret, target, place));
    }

    /// Another machine's or a container's variables have no stand-ins, so listing them shows their secrets.
    pub(crate) fn list_variables(&mut self) {
        if !self.scope.is_local() {
            let detail = "shows the variables there, secrets among them";
            self.read_secret("its variables", Place::Remote, detail, "name the variable that you need");
        }
    }
}
