//! Decides what one run may do at each host: what its grant says, and what a person has allowed since.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use aforge_core::{Credential, Network, Rights, host_matches, is_public_source, split_port, takes_no_uploads};

use super::{Outbound, TemporaryHosts};

const MAX_HOSTS_KEPT: usize = 200;
/// One command may ask about this many hosts, so that it cannot bury the person in tickets.
const MAX_EGRESS_REQUESTS: usize = 16;
const REFUSAL_TTL: Duration = Duration::from_secs(5);

/// Asks whether a running command may reach a host that is not in its grant.
pub struct EgressRequest {
    /// The host has its port, unless that is 80 or 443.
    pub host: String,
    /// This is set if the request could send data to the host, and not only read from it.
    pub sends: bool,
    /// This is set if the host is asked about because it is on a private network.
    pub is_private: bool,
    /// This names the secret that the request carries, if that is what is asked about.
    pub secret: Option<String>,
    /// This is set if the run has already waited for the same answer.
    pub is_repeated: bool,
    /// This becomes true when the run ends, and the authorizer should then stop waiting.
    pub has_ended: Arc<AtomicBool>,
}

/// Takes a request through the gate, and may wait for a person. Returns the credentials that the proxy may add for the
/// host, or the reason for a refusal.
pub type EgressAuthorizer = Arc<dyn Fn(EgressRequest) -> Result<Vec<Credential>, String> + Send + Sync>;

/// Holds the last refusal of one host. Requests for the same host queue at its lock.
type HostDecision = Arc<tokio::sync::Mutex<Option<Refusal>>>;

/// What a request needs at its host.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Want {
    Read,
    Send,
    /// The host is on a private network.
    PrivateAddress,
    /// It carries the secret of this name.
    Secret(String),
}

struct Refusal {
    at: Instant,
    reason: String,
}

/// Lists the hosts that a run reached, and those that it was refused.
#[derive(Default)]
pub(crate) struct HostHistory {
    pub contacted: Vec<String>,
    /// Each pair is a host and the reason why it was refused.
    pub refused: Vec<(String, String)>,
}

/// Holds the hosts that one run may reach, and its history. Every `host` that is passed in must have its port.
pub(super) struct Access {
    egress_authorizer: Option<EgressAuthorizer>,
    temporary_hosts: TemporaryHosts,
    pub has_ended: Arc<AtomicBool>,
    /// Says whether a port on this machine is one that only a direct connection may reach.
    pub is_only_direct: fn(u16) -> bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    network: Network,
    approved_for_reading: Vec<String>,
    /// A host that matches one of these patterns is closed until it is among the `cleared`.
    doubted: Vec<String>,
    cleared: BTreeSet<String>,
    /// Each pair is a host, and the name of a secret that may go to it.
    approved_secrets: BTreeSet<(String, String)>,
    asked: HashMap<(String, Want), HostDecision>,
    contacted: BTreeSet<String>,
    /// Each pair is a host, and a reason why it was refused.
    refused: BTreeSet<(String, String)>,
}

fn any_matches(patterns: &[String], host: &str) -> bool {
    patterns.iter().any(|pattern| host_matches(pattern, host))
}

/// Returns `host` as a person would write it, without `:443` or `:80`.
pub(super) fn without_default_port(host: &str) -> &str {
    host.strip_suffix(":443").or(host.strip_suffix(":80")).unwrap_or(host)
}

impl Access {
    /// Starts from the network access in `rights`. With no authorizer, any other host is refused.
    pub(super) fn new(
        rights: &Rights,
        egress_authorizer: Option<EgressAuthorizer>,
        temporary_hosts: TemporaryHosts,
        outbound: &Outbound,
    ) -> Self {
        let registries = outbound.registries().chain(&outbound.local_reads).cloned().collect();
        let state = Mutex::new(State {
            network: rights.network.clone(),
            approved_for_reading: registries,
            doubted: outbound.doubted.clone(),
            ..State::default()
        });
        Self {
            egress_authorizer,
            temporary_hosts,
            has_ended: Arc::default(),
            is_only_direct: outbound.is_only_direct,
            state,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn allows(&self, host: &str, want: &Want) -> bool {
        if *want == Want::PrivateAddress {
            return any_matches(&self.listed(), host);
        }
        let state = self.state();
        if any_matches(&state.doubted, host) && !state.cleared.contains(host) {
            return false;
        }
        let sends = match want {
            Want::Secret(name) => return state.approved_secrets.contains(&(host.to_owned(), name.clone())),
            want => *want == Want::Send,
        };
        if state.may_send(host) {
            return true;
        }
        if !sends && state.may_read(host) {
            return true;
        }
        for grant in self.temporary_hosts.current() {
            if any_matches(&grant.open, host) {
                return true;
            }
            if !sends && any_matches(&grant.read, host) {
                return true;
            }
        }
        false
    }

    /// Returns whether a connection to `host` may be passed through without a look at its contents.
    pub(super) fn may_tunnel(&self, host: &str, outbound: &Outbound) -> bool {
        // A tunnel could outlast a temporary grant.
        if self.temporary_hosts.current().iter().any(|grant| any_matches(&grant.open, host)) {
            return false;
        }
        if self.credential_for(host).is_some() || any_matches(&outbound.git_hosts, host) {
            return false;
        }
        if outbound.stand_ins.iter().any(|secret| secret.belongs_to(host)) && !any_matches(&outbound.tunnelled, host) {
            return false;
        }
        // Unseen code may not trust the proxy's authority, as Java does not.
        if takes_no_uploads(host) && !outbound.is_understood {
            return self.allows(host, &Want::Read);
        }
        (outbound.is_listed(host) || any_matches(&outbound.tunnelled, host)) && self.allows(host, &Want::Send)
    }

    /// Returns the patterns of the hosts whose address may be a private one.
    pub(super) fn listed(&self) -> Vec<String> {
        let state = self.state();
        let mut listed = state.network.open.clone();
        listed.extend_from_slice(&state.network.local);
        listed.extend_from_slice(&state.approved_for_reading);
        for credential in &state.network.credentials {
            listed.push(credential.host.clone());
        }
        if !state.network.direct.is_empty() {
            listed.push("*".to_owned());
        }
        listed
    }

    /// Returns the credential that requests to `host` get. One that names no port goes only to ports 80 and 443.
    pub(super) fn credential_for(&self, host: &str) -> Option<Credential> {
        let has_default_port = without_default_port(host) != host;
        let state = self.state();
        for credential in &state.network.credentials {
            if !host_matches(&credential.host, host) {
                continue;
            }
            let names_port = split_port(&credential.host).1.is_some();
            if names_port || has_default_port {
                return Some(credential.clone());
            }
        }
        None
    }

    /// Checks one request to `host`, and asks the authorizer if the run may not make it yet. The error is the reason
    /// for a refusal.
    pub(super) async fn permit(&self, host: &str, want: Want) -> Result<(), String> {
        if self.allows(host, &want) {
            return Ok(());
        }
        let Some(decision) = self.decision_for(host, &want) else {
            return Err(too_many_hosts());
        };
        let Some(egress_authorizer) = self.egress_authorizer.clone() else {
            return Err("its grant does not name the host, and nobody can be asked".to_owned());
        };
        let mut last_refusal = decision.lock().await;
        // Another request may have got an answer while this one waited for the lock.
        if self.allows(host, &want) {
            return Ok(());
        }
        if let Some(refusal) = &*last_refusal
            && refusal.at.elapsed() < REFUSAL_TTL
        {
            return Err(refusal.reason.clone());
        }
        let request = EgressRequest {
            host: without_default_port(host).to_owned(),
            sends: !matches!(want, Want::Read | Want::PrivateAddress),
            is_private: want == Want::PrivateAddress,
            secret: if let Want::Secret(name) = &want { Some(name.clone()) } else { None },
            is_repeated: last_refusal.is_some(),
            has_ended: Arc::clone(&self.has_ended),
        };
        let asking = tokio::task::spawn_blocking(move || egress_authorizer(request));
        match asking.await.map_err(|error| error.to_string())? {
            Ok(credentials) => {
                self.note_approval(host, want, credentials);
                Ok(())
            }
            Err(reason) => {
                *last_refusal = Some(Refusal { at: Instant::now(), reason: reason.clone() });
                Err(reason)
            }
        }
    }

    /// Returns the slot for the decision about `host`, or `None` if the run has asked about too many others.
    fn decision_for(&self, host: &str, want: &Want) -> Option<HostDecision> {
        let mut state = self.state();
        let key = (host.to_owned(), want.clone());
        if state.asked.len() >= MAX_EGRESS_REQUESTS && !state.asked.contains_key(&key) {
            return None;
        }
        Some(Arc::clone(state.asked.entry(key).or_default()))
    }

    fn note_approval(&self, host: &str, want: Want, credentials: Vec<Credential>) {
        let mut state = self.state();
        state.cleared.insert(host.to_owned());
        if matches!(want, Want::Read | Want::PrivateAddress) {
            state.approved_for_reading.push(host.to_owned());
        } else {
            state.network.open.push(host.to_owned());
        }
        if let Want::Secret(name) = want {
            state.approved_secrets.insert((host.to_owned(), name));
        }
        state.network.credentials.extend(credentials);
        state.refused.retain(|(refused, _)| refused != without_default_port(host));
    }

    /// Lets the run read from the host of one of the project's remotes, whose address may be a private one.
    pub(super) fn open_for_git(&self, host: &str) {
        let approved = &mut self.state().approved_for_reading;
        if !approved.iter().any(|known| known == host) {
            approved.push(host.to_owned());
        }
    }

    /// Records that the run reached `host`. Past [`MAX_HOSTS_KEPT`], an ellipsis stands for all further hosts.
    pub(super) fn note_contact(&self, host: &str) {
        let mut state = self.state();
        let name = if state.contacted.len() < MAX_HOSTS_KEPT { without_default_port(host) } else { "…" };
        state.contacted.insert(name.to_owned());
    }

    /// Records why `host` was refused, unless the list of refusals is full.
    pub(super) fn note_refusal(&self, host: &str, reason: &str) {
        let mut state = self.state();
        if state.refused.len() < MAX_EGRESS_REQUESTS {
            state.refused.insert((without_default_port(host).to_owned(), reason.to_owned()));
        }
    }

    /// Returns the hosts that were reached or refused since this was last called.
    pub(super) fn take_history(&self) -> HostHistory {
        let mut state = self.state();
        HostHistory {
            contacted: std::mem::take(&mut state.contacted).into_iter().collect(),
            refused: std::mem::take(&mut state.refused).into_iter().collect(),
        }
    }
}

impl State {
    /// Returns whether the run may send to `host`, which includes reading from it.
    fn may_send(&self, host: &str) -> bool {
        let network = &self.network;
        if !network.direct.is_empty() {
            return true;
        }
        any_matches(&network.open, host) || any_matches(&network.local, host) || any_matches(&network.push, host)
    }

    fn may_read(&self, host: &str) -> bool {
        if any_matches(&self.network.read, host) || any_matches(&self.approved_for_reading, host) {
            return true;
        }
        self.network.sources && is_public_source(host)
    }
}

fn too_many_hosts() -> String {
    format!("one run may ask about {MAX_EGRESS_REQUESTS} hosts at most; list it under network.hosts in aforge.toml")
}
