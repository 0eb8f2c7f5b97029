//! Which hosts a grant names, how each may be reached, and which tokens are lent for them.

use aforge_core::{
    Credential, Effect, EffectKind, Network, Place, Rights, host_matches, is_loopback, is_public_source, split_port,
};

use crate::Settings;
use crate::rights::{Trust, tidy};

/// Adds what one outward effect needs.
pub(crate) fn add(rights: &mut Rights, effect: &Effect, trust: Trust) {
    let (network, host) = (&mut rights.network, effect.target.clone());
    let is_web = effect.web || is_public_source(&host) && effect.program != "git" && effect.program != "gh";
    match effect.place {
        Place::Service | Place::Database => network.local.extend(Some(host).filter(|host| is_loopback(host))),
        _ if !is_web && trust >= Trust::Vouched => network.direct.push(host),
        // The proxy asks about it once it is known.
        Place::Unknown => network.sources = true,
        _ if matches!(effect.kind, EffectKind::Fetch | EffectKind::Connect) => network.read.push(host),
        _ if effect.kind == EffectKind::Push && rights.transparent => network.push.push(host),
        _ => network.open.push(host),
    }
}

/// Adds what follows from the command as a whole, and from the settings.
pub(crate) fn complete(rights: &mut Rights, effects: &[Effect], settings: &Settings) {
    let is_named = |credential: &&Credential| {
        let named = effects.iter().filter(|effect| effect.kind.is_outward() && effect.place != Place::Application);
        let (name, _) = split_port(&credential.host);
        named.map(|effect| split_port(&effect.target).0).any(|host| host_matches(name, host))
            || (!rights.transparent && settings.hosts.iter().any(|listed| host_matches(listed, &credential.host)))
            || credential.variable().is_some_and(|name| rights.variables.contains(name))
    };
    let credentials = settings.credentials.iter().filter(is_named).cloned().collect();
    let model_keys = settings.models.values().filter_map(|card| card.key_variable.as_ref());
    rights.concealed =
        settings.credentials.iter().filter_map(Credential::variable).chain(model_keys).cloned().collect();
    let network = &mut rights.network;
    network.credentials = credentials;
    if !rights.transparent && network.direct.is_empty() {
        network.sources = true;
    } else if !network.sources && network.uses_proxy() && effects.iter().any(|effect| effect.kind == EffectKind::Invoke)
    {
        // Nothing unseen runs and every address is known, so it can only be a redirect that leads elsewhere.
        network.read.push("*".to_owned());
    }
    if *network != Network::default() {
        let (local, remote): (Vec<_>, Vec<_>) = settings.hosts.iter().cloned().partition(|host| is_loopback(host));
        network.local.extend(local);
        if settings.is_network_open {
            (network.sources, network.read, network.push, network.open) = Default::default();
            network.direct = vec!["*".to_owned()];
        } else if network.uses_proxy() {
            network.open.extend(remote);
        }
    }
    [&mut network.read, &mut network.push, &mut network.open, &mut network.local, &mut network.direct]
        .into_iter()
        .for_each(tidy);
}
