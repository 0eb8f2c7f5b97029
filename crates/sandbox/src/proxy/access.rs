//! What one run may do at each host: what its grant says, and what a person has allowed since.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use aforge_core::{Credential, Network, Rights, host_matches, is_public_source, split_port, takes_no_uploads};

use super::TemporaryHosts;

const MAX_HOSTS_KEPT: usize = 200;
/// So that one command cannot bury the person in tickets.
const MAX_QUESTIONS: usize = 16;
const REFUSAL_TTL: Duration = Duration::from_secs(5);

pub struct EgressRequest {
    pub host: String,
    pub sends: bool,
    /// Whether this run has already waited for the same answer.
    pub is_repeated: bool,
    pub has_ended: Arc<AtomicBool>,
}

/// Takes a question through the gate, and may wait for a person. Returns the tokens lent, or why it was refused.
pub type EgressAuthorizer = Arc<dyn Fn(EgressRequest) -> Result<Vec<Credential>, String> + Send + Sync>;

/// The last refusal of one question. Requests for the same host queue at its lock.
type HostDecision = Arc<tokio::sync::Mutex<Option<(Instant, String)>>>;

pub(super) struct Access {
    egress_authorizer: Option<EgressAuthorizer>,
    temporary_hosts: TemporaryHosts,
    pub has_ended: Arc<AtomicBool>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    network: Network,
    approved_for_reading: Vec<String>,
    asked: HashMap<(String, bool), HostDecision>,
    contacted: BTreeSet<String>,
    refused: BTreeMap<String, String>,
}

fn any_matches(patterns: &[String], host: &str) -> bool {
    patterns.iter().any(|pattern| host_matches(pattern, host))
}

/// As a person would write it.
pub(super) fn without_default_port(host: &str) -> &str {
    host.strip_suffix(":443").or(host.strip_suffix(":80")).unwrap_or(host)
}

/// Every `host` here has its port.
impl Access {
    pub(super) fn new(
        rights: &Rights,
        egress_authorizer: Option<EgressAuthorizer>,
        temporary_hosts: TemporaryHosts,
    ) -> Self {
        let state = Mutex::new(State { network: rights.network.clone(), ..State::default() });
        Self { egress_authorizer, temporary_hosts, has_ended: Arc::default(), state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn allows(&self, host: &str, sends: bool) -> bool {
        let State { network, approved_for_reading, .. } = &*self.state();
        let may_read = any_matches(&network.read, host)
            || any_matches(approved_for_reading, host)
            || (network.sources && is_public_source(host));
        let is_open =
            any_matches(&network.open, host) || any_matches(&network.local, host) || !network.direct.is_empty();
        let is_lent = |temporary_grant: &Arc<Network>| {
            any_matches(&temporary_grant.open, host) || (!sends && any_matches(&temporary_grant.read, host))
        };
        is_open
            || any_matches(&network.push, host)
            || (may_read && !sends)
            || self.temporary_hosts.current().iter().any(is_lent)
    }

    /// Whether the connection's contents need no look. A tunnel could outlast a loan.
    pub(super) fn may_tunnel(&self, host: &str) -> bool {
        let is_lent =
            self.temporary_hosts.current().iter().any(|temporary_grant| any_matches(&temporary_grant.open, host));
        !is_lent && self.credential_for(host).is_none() && self.allows(host, !takes_no_uploads(host))
    }

    /// The hosts whose address may be a private one.
    pub(super) fn listed(&self) -> Vec<String> {
        let State { network, approved_for_reading, .. } = &*self.state();
        let lent = network.credentials.iter().map(|credential| &credential.host);
        let any = network.direct.first().map(|_| "*".to_owned());
        network.open.iter().chain(&network.local).chain(approved_for_reading).chain(lent).cloned().chain(any).collect()
    }

    /// A token for a host without a port goes only to the usual ports.
    pub(super) fn credential_for(&self, host: &str) -> Option<Credential> {
        let fits = |credential: &&Credential| {
            host_matches(&credential.host, host)
                && (split_port(&credential.host).1.is_some() || without_default_port(host) != host)
        };
        self.state().network.credentials.iter().find(fits).cloned()
    }

    pub(super) async fn permit(&self, host: &str, sends: bool) -> Result<(), String> {
        if self.allows(host, sends) {
            return Ok(());
        }
        let asked = {
            let (mut state, key) = (self.state(), (host.to_owned(), sends));
            let has_room = state.asked.len() < MAX_QUESTIONS || state.asked.contains_key(&key);
            has_room.then(|| Arc::clone(state.asked.entry(key).or_default()))
        };
        let (asked, egress_authorizer) = asked.zip(self.egress_authorizer.clone()).ok_or_else(|| {
            format!("one run may ask about {MAX_QUESTIONS} hosts at most; list it under network.hosts in aforge.toml")
        })?;
        let mut last_refusal = asked.lock().await;
        match &*last_refusal {
            _ if self.allows(host, sends) => return Ok(()),
            Some((when, reason)) if when.elapsed() < REFUSAL_TTL => return Err(reason.clone()),
            _ => {}
        }
        let question = EgressRequest {
            host: without_default_port(host).to_owned(),
            sends,
            is_repeated: last_refusal.is_some(),
            has_ended: Arc::clone(&self.has_ended),
        };
        let answer = tokio::task::spawn_blocking(move || egress_authorizer(question))
            .await
            .map_err(|error| error.to_string())?;
        let credentials = answer.inspect_err(|reason| *last_refusal = Some((Instant::now(), reason.clone())))?;
        let State { network, approved_for_reading, refused, .. } = &mut *self.state();
        if sends { &mut network.open } else { approved_for_reading }.push(host.to_owned());
        network.credentials.extend(credentials);
        refused.remove(without_default_port(host));
        Ok(())
    }

    pub(super) fn note_contact(&self, host: &str) {
        let contacted = &mut self.state().contacted;
        contacted.insert(if contacted.len() < MAX_HOSTS_KEPT { without_default_port(host) } else { "…" }.to_owned());
    }

    pub(super) fn note_refusal(&self, host: &str, reason: &str) {
        let refused = &mut self.state().refused;
        if refused.len() < MAX_QUESTIONS {
            refused.insert(without_default_port(host).to_owned(), reason.to_owned());
        }
    }

    pub(super) fn take_history(&self) -> (Vec<String>, Vec<(String, String)>) {
        let State { contacted, refused, .. } = &mut *self.state();
        (std::mem::take(contacted).into_iter().collect(), std::mem::take(refused).into_iter().collect())
    }
}
