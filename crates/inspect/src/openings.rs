//! The effects of opening a port, a socket, a path or the signing key to a command that was not granted it.

use aforge_core::{Effect, EffectKind, Opening, Place};

use crate::walk::Walk;

impl Walk<'_> {
    pub(crate) fn opening(&mut self, what: &Opening) {
        match what {
            Opening::Port(port) => {
                let detail = "is a service on this machine, and what a command does there cannot be undone";
                self.service(&format!("localhost:{port}"), detail, "list it under network.hosts");
            }
            Opening::Socket(path) => {
                let detail = "leads to a program outside the sandbox, which could act for the command with your rights";
                self.service(path, detail, "use the tool in a command of its own, which aforge can understand");
            }
            Opening::Signing => {
                let detail = "would sign a commit or a tag that the command's own words do not make";
                self.service(Effect::SIGNING_KEY, detail, "make it with a git command");
            }
            Opening::Folder(path) => self.blaming(path, |walk| walk.change_within(EffectKind::Edit, path)),
            Opening::File(path) => self.blaming(path, |walk| walk.change_real(EffectKind::Edit, path)),
        }
    }

    fn service(&mut self, target: &str, detail: &str, instead: &str) {
        self.blaming(target, |walk| {
            walk.explaining(detail, instead, |walk| _ = walk.emit(EffectKind::Connect, target, Place::Service));
        });
    }
}
