//! Rights, as a person is told of them.

use std::fmt;
use std::path::PathBuf;

use super::{Network, Rights};
use crate::some_of;

impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&rights(self))
    }
}

fn rights(rights: &Rights) -> String {
    if !rights.steps.is_empty() {
        return "run the held steps above, each with the rights named beneath it".to_owned();
    } else if rights.isolated {
        return "compute, with no files, network or other programs".to_owned();
    } else if rights.uncontained {
        return "everything: it runs uncontained, with no sandbox".to_owned();
    }
    let paths = |lists: &[&Vec<PathBuf>]| {
        lists.iter().copied().flatten().map(|path| path.display().to_string()).collect::<Vec<_>>()
    };
    let mut written = paths(&[&rights.write, &rights.replace, &rights.unguarded, &rights.caches]);
    written.dedup();
    let revealed: Vec<String> = paths(&[&rights.reveal]).into_iter().filter(|path| !written.contains(path)).collect();
    let lists = [
        ("write", written),
        ("read", revealed),
        ("connect to", paths(&[&rights.sockets])),
        ("see the variables", rights.variables.clone()),
    ];
    let mut parts = vec![if rights.write_project { "change the project" } else { "read the project" }.to_owned()];
    parts.extend(
        lists.into_iter().filter(|(_, list)| !list.is_empty()).map(|(verb, list)| format!("{verb} {}", some_of(&list))),
    );
    parts.extend(network(&rights.network));
    let git = [(rights.git.fetches, "fetch"), (rights.git.pushes, "push"), (rights.git.github.is_some(), "use gh")];
    let brokered: Vec<&str> = git.into_iter().filter(|(is_granted, _)| *is_granted).map(|(_, verb)| verb).collect();
    parts.extend((!brokered.is_empty()).then(|| format!("{} with your login", brokered.join(" and "))));
    parts.extend(rights.detach.then(|| "leave a job running".to_owned()));
    parts.join("; ")
}

fn network(network: &Network) -> Vec<String> {
    let sources = network.sources.then(|| "package registries and code hosts".to_owned());
    let named = network.read.iter().map(|host| if host == "*" { "wherever that redirects" } else { host }.to_owned());
    let lists = [
        ("fetch from", named.rev().chain(sources).collect()),
        ("send to", [&network.push[..], &network.open, &network.local].concat()),
        ("use the whole network, for", network.direct.clone()),
        ("use, unseen, the token for", network.credentials.iter().map(|credential| credential.host.clone()).collect()),
    ];
    let parts =
        lists.into_iter().filter(|(_, list)| !list.is_empty()).map(|(verb, list)| format!("{verb} {}", some_of(&list)));
    Some(parts.collect::<Vec<_>>()).filter(|parts| !parts.is_empty()).unwrap_or_else(|| vec!["no network".to_owned()])
}
