//! Rights follow the effects. A sandbox surrounds the whole command, so the least trusted part sets what is lent.

use std::path::PathBuf;

use aforge_core::{
    Effect, EffectKind, GitHubAccess, GitRights, Limits, Operation, Place, Rights, host_matches, is_loopback,
    split_port,
};

use crate::{PolicyInput, Settings, network, profiles, servers};

const GITHUB: &str = "github.com";

/// How well the command's code is known, from worst to best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trust {
    /// Gets the project, and the caches and hosts that its effects name, but no credential.
    Unseen,
    /// A person or their policy answers for it, so it gets all that its effects name.
    Vouched,
    Understood,
}

pub(crate) struct DerivedRights {
    pub rights: Rights,
    pub withheld: Vec<String>,
    /// This push would start and then fail for want of something withheld.
    pub starved_push: Option<Effect>,
}

impl DerivedRights {
    pub(crate) fn of(case: &PolicyInput<'_>, settings: &Settings, trust: Trust) -> Self {
        let transparent = !case.effects.iter().any(|effect| effect.kind.is_opaque());
        let rights = Rights { transparent, uncontained: !case.contained, limits: settings.limits, ..Rights::default() };
        let mut allowance = Self { rights, withheld: Vec::new(), starved_push: None };
        for effect in &case.effects {
            let is_brokered = case.contained && add_brokered(&mut allowance.rights.git, effect);
            if effect.target == Effect::SIGNING_KEY {
                continue;
            }
            if is_brokered && trust == Trust::Unseen {
                // The proxy and the broker have the logins, and give the command no other way to the host.
                allowance.rights.network.read.extend(effect.web.then(|| effect.target.clone()));
            } else if trust >= needs(effect, settings) || !case.contained {
                add(&mut allowance.rights, effect, trust);
            } else if is_local_read(effect) {
                allowance.rights.network.read.push(effect.target.clone());
            } else if effect.kind != EffectKind::Observe && effect.place != Place::Database {
                allowance.withheld.push(case.short(&effect.target));
                if effect.kind == EffectKind::Push && effect.place != Place::Application {
                    allowance.starved_push.get_or_insert_with(|| effect.clone());
                }
            }
        }
        let rights = &mut allowance.rights;
        if !transparent {
            rights.caches.extend(settings.writable.iter().cloned());
            rights.variables.extend(settings.given_variables.iter().cloned());
        }
        network::complete(rights, &case.effects, settings);
        servers::adjust_rights(rights, case);
        profiles::narrow(rights, case);
        match &case.action.operation {
            Operation::Plan { covers, .. } => rights.steps.clone_from(covers),
            Operation::Code { .. } => *rights = isolation(settings.limits),
            _ => {}
        }
        rights.write_project &= case.project.is_some();
        for paths in [
            &mut rights.write,
            &mut rights.replace,
            &mut rights.caches,
            &mut rights.unguarded,
            &mut rights.reveal,
            &mut rights.sockets,
        ] {
            tidy(paths);
        }
        [&mut rights.variables, &mut allowance.withheld].into_iter().for_each(tidy);
        allowance
    }
}

/// Adds what the broker must do for an effect of git's or gh's. Returns whether the effect then needs nothing else.
fn add_brokered(git: &mut GitRights, effect: &Effect) -> bool {
    let is_login = matches!(effect.kind, EffectKind::UseCredential | EffectKind::UseVariable | EffectKind::UseSocket);
    match (effect.program.as_str(), effect.kind) {
        _ if effect.target == Effect::SIGNING_KEY => git.signs = true,
        ("git", EffectKind::Fetch) if effect.remote.is_some() => {
            git.fetches = true;
            // A dry run of a push asks the remote just as a push does.
            git.pushes |= !effect.branches.is_empty();
        }
        ("git", _) if effect.remote.is_some() => git.pushes = true,
        ("git", EffectKind::Push) if effect.place == Place::Outside => git.pushes = true,
        ("gh", EffectKind::Fetch) if effect.target == GITHUB => {
            git.github = git.github.max(Some(GitHubAccess::Read));
            // gh runs git to check a pull request out.
            git.fetches = true;
        }
        ("gh", EffectKind::Push) if effect.target == GITHUB => git.github = Some(GitHubAccess::Add),
        (program, _) => return is_login && ["git", "gh"].contains(&program),
    }
    true
}

/// Says whether an effect is a plain HTTP read from one port on this machine, which the proxy can hold to reading.
fn is_local_read(effect: &Effect) -> bool {
    let is_plain_http = effect.web && !effect.part.contains("https://");
    effect.kind == EffectKind::Fetch
        && is_plain_http
        && is_loopback(&effect.target)
        && split_port(&effect.target).1.is_some()
}

/// Code mode's limits, or the policy's where those are lower.
fn isolation(max: Limits) -> Rights {
    let (seconds, memory_mib) = (max.seconds.min(30), max.memory_mib.min(128));
    let limits = Limits { seconds, memory_mib, processes: 1, output_mib: 1 };
    Rights { isolated: true, limits, ..Rights::default() }
}

pub(crate) fn tidy<T: Ord>(list: &mut Vec<T>) {
    list.sort();
    list.dedup();
}

/// The trust that the whole command must have for this effect to get its rights.
///
/// An effect that the default rules hold gets here only if the policy allows it, and then it has its rights.
fn needs(effect: &Effect, settings: &Settings) -> Trust {
    match effect.kind {
        EffectKind::UseCredential | EffectKind::UseVariable | EffectKind::UseSocket | EffectKind::Observe => {
            Trust::Vouched
        }
        EffectKind::ReadSecret | EffectKind::Elevate | EffectKind::Administer | EffectKind::Discard => Trust::Vouched,
        kind if kind.is_outward() => match effect.place {
            Place::Service | Place::Database
                if settings.hosts.iter().any(|host| host_matches(host, &effect.target)) =>
            {
                Trust::Unseen
            }
            Place::Outside | Place::Service | Place::Database => Trust::Vouched,
            _ if kind == EffectKind::Push => Trust::Vouched,
            _ => Trust::Unseen,
        },
        _ => Trust::Unseen,
    }
}

fn add(rights: &mut Rights, effect: &Effect, trust: Trust) {
    let target = effect.target.clone();
    let known_folder = effect.known_folder();
    let path = PathBuf::from(known_folder.unwrap_or(&target));
    match (effect.kind, effect.place) {
        (EffectKind::Elevate | EffectKind::Administer, place) => rights.uncontained |= place != Place::Remote,
        (EffectKind::Observe, place) => rights.observe |= place != Place::Remote,
        // Both must know processes by the numbers that the rest of the machine uses.
        (EffectKind::Detach, _) => (rights.detach, rights.observe) = (true, true),
        (EffectKind::Signal, _) => (rights.signal_jobs, rights.observe) = (true, true),
        (EffectKind::UseVariable, _) => rights.variables.push(target),
        (EffectKind::Discard, _) => rights.replace.push(path),
        (EffectKind::UseSocket, _) => rights.sockets.push(path),
        (EffectKind::UseCache, _) => rights.caches.push(path),
        (EffectKind::ReadSecret, Place::Nowhere) => {
            rights.variables.extend(target.strip_prefix('$').map(str::to_owned))
        }
        (EffectKind::UseCredential | EffectKind::ReadSecret, place) if place != Place::Remote => {
            rights.reveal.push(path)
        }
        (EffectKind::Restore, _) => rights.write_project = true,
        (kind, _) if kind.is_opaque() => rights.write_project = true,
        (kind, Place::Outside) if kind.is_outward() => rights.write.push(path),
        (kind, Place::Scratch | Place::Application) if kind.is_outward() => {}
        (kind, place) if kind.is_outward() && place.is_in_project() => rights.write_project = true,
        (kind, _) if kind.is_outward() => network::add(rights, effect, trust),
        (kind, Place::Outside) if kind.changes_files() && path.is_absolute() => {
            add_outside(rights, effect, path, known_folder.is_some())
        }
        (kind, Place::Guarded | Place::Unsaved | Place::Repository) if kind.changes_files() => {
            rights.write_project = true;
            if effect.place == Place::Repository && kind == EffectKind::Delete && !path.ends_with(".git") {
                rights.replace.push(path.clone());
            }
            rights.unguarded.push(path);
        }
        (kind, Place::Project | Place::Regenerable | Place::Unknown) if kind.changes_files() => {
            rights.write_project = true
        }
        _ => {}
    }
}

/// Rights on a file's folder reach further than the file, so unseen code gets them only for a deletion.
fn add_outside(rights: &mut Rights, effect: &Effect, path: PathBuf, is_folder: bool) {
    rights.reveal.push(path.clone());
    let makes_folder = is_folder || ["mkdir", "aforge", "git"].contains(&effect.program.as_str());
    match effect.kind {
        _ if rights.transparent && !is_folder && effect.program != "aforge" => rights.replace.push(path),
        EffectKind::Delete if !is_folder => rights.replace.push(path),
        _ if makes_folder => rights.caches.push(path),
        _ => rights.write.push(path),
    }
}
