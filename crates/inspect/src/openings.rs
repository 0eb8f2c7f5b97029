//! The effects of opening a port, a socket, a path or the signing key to a command that was not granted it.

use aforge_core::{DatabaseLogin, Effect, EffectKind, Opening, Place};

use crate::Coverage;
use crate::walk::Walk;

impl Walk<'_> {
    pub(crate) fn opening(&mut self, what: &Opening) {
        match what {
            Opening::Port(port) => {
                let (service, host_env) = (format!("localhost:{port}"), self.host_env);
                let probe = host_env.database_probe.as_ref();
                let coverage = probe.map(|probe| probe.coverage(host_env, &service, &DatabaseLogin::default()));
                let detail = if coverage == Some(Coverage::Saved) {
                    "is the project's database server; undo covers its databases, but not what a superuser can do besides, \
                     such as run programs outside the sandbox"
                } else {
                    "is a service on this machine, and what a command does there cannot be undone"
                };
                self.service(&service, detail, "list it under network.hosts");
            }
            Opening::Socket(path) => {
                let detail = "leads to a program outside the sandbox, which could act for the command with your rights";
                self.service(path, detail, "use the tool in a command of its own, which aforge can understand");
            }
            Opening::Signing => {
                let detail = "would sign a commit or a tag that the command's own words do not make";
                self.service(Effect::SIGNING_KEY, detail, "make it with a git command");
            }
            Opening::Database { server, reason } => {
                let detail = format!("is a database server where undo could not bring everything back, since {reason}");
                self.service(server, &detail, "mend that, or list the server under databases.unsaved");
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
