//! Sets up the sandbox for one command: its files, its variables, its proxy and the check on what it pushes.

use std::ffi::OsString;
use std::io;

use aforge_core::{Effect, EffectKind, Operation, Place, Secret, Tier, mask_secrets, split_port, start_of};
use aforge_sandbox::{
    JobEntry, JournalScope, Layout, Masking, Outbound, Proxy, PushCheck, SandboxSpec, SpecInput, StartInput, Streams,
    Supervised, spare_scratch,
};
use aforge_snapshot::Recorder;
use aforge_vault::Unsynced;

use super::{ExecError, Executor};
use crate::{GatePass, PERSON};

impl Executor<'_> {
    /// Starts the command. Returns it with its layout, which says afterwards what was kept from it.
    pub(super) fn start(
        &self,
        pass: &GatePass,
        argv: Vec<String>,
        journal: Option<JournalScope>,
        recorder: Option<&Recorder>,
    ) -> Result<(Supervised, Layout), ExecError> {
        // Only the journal can save a file that the mirror does not hold, so without one such files are read-only.
        let unwatched = recorder.filter(|_| journal.is_none());
        let unsaved = unwatched.map(|recorder| recorder.unsaved.as_slice()).unwrap_or_default();
        let (action, rights, tier) = (pass.action(), pass.rights(), pass.tier());
        let mut layout = Layout::default();
        let mut proxy = None;
        let mut variables: Vec<(OsString, OsString)> = Vec::new();
        if tier != Tier::Uncontained && !rights.isolated {
            layout = Layout::of(rights, self.host_env, tier, unsaved)?;
            if self.connection.is_some() && tier == Tier::Bubblewrap {
                layout.freeze_guarded_files(self.host_env);
            }
            let concealment = self.context.concealment(action, pass.effects(), &self.engine.folders.state)?;
            variables = layout.conceal(concealment, rights, self.host_env, tier);
            let secret = self.context.secret_variables(&[rights.variables.as_slice(), &self.given_variables].concat());
            variables.extend(secret.values.into_iter().map(|(name, value)| (name.into(), value.into())));
            proxy = self.proxy(pass, secret.stand_ins)?;
        }
        let push_check = self.push_check(pass)?;
        layout.revealed.extend(push_check.iter().map(|check| check.helpers.clone()));
        let masking = self.masking(pass);

        let mut spec = SandboxSpec::new(SpecInput {
            argv,
            cwd: action.cwd.clone(),
            rights,
            tier,
            layout,
            proxy: proxy.as_ref(),
            streams: self.streams,
            timeout: self.timeout,
        });
        let log = recorder.filter(|_| journal.is_some()).map(Recorder::log);
        spec.journal = journal;
        spec.has_terminal |= masking.needs_terminal(self.streams);
        spec.reach.push_check_port = push_check.as_ref().map(|check| check.port);
        spec.env.extend(variables);
        spec.env.extend(push_check.iter().flat_map(PushCheck::variables));
        self.add_callers_variables(pass, &mut spec);

        let command = mask_secrets(&action.operation.command_line().chars().take(1000).collect::<String>());
        let mut entry = JobEntry::new(self.jobs, pass.run(), pass.project().cloned(), command, tier);
        entry.cancellation = self.cancellation.cloned();
        let stored = recorder.map(|recorder| recorder.store().unsynced());
        let sync = || pass.unsynced().into_iter().chain(&stored).try_for_each(Unsynced::sync).map_err(io::Error::other);
        let input = StartInput {
            spec: &spec,
            streams: self.streams,
            connection: self.connection,
            proxy,
            push_check,
            masking,
            network: rights.network.clone(),
            entry,
            log,
        };
        Ok((Supervised::start(input, sync)?, spec.layout))
    }

    fn add_callers_variables(&self, pass: &GatePass, spec: &mut SandboxSpec) {
        spec.env.extend(self.variables.iter().map(|(name, value)| (name.into(), value.into())));
        let inputs = pass.action().inputs.iter();
        spec.env.extend(inputs.map(|(name, value)| (name.into(), value.as_deref().unwrap_or_default().into())));
        if let Some(connection) = self.connection {
            spec.env.extend(connection.given.variables.iter().map(|(name, value)| (name.into(), value.into())));
            for word in spec.argv.iter_mut().skip(1) {
                if let Some(real) = connection.given.secret_words.get(word) {
                    word.clone_from(real);
                }
            }
            connection.granted.get_or_init(|| (pass.rights().clone(), pass.tier()));
        }
    }

    /// A person at a terminal sees the real values, and so does one who has wrapped a whole agent there.
    fn masking(&self, pass: &GatePass) -> Masking {
        let is_persons = pass.action().actor.name == PERSON || self.streams == Streams::Interactive;
        Masking { secrets: self.context.secrets_masked_for(pass.effects()), covers_terminal: !is_persons }
    }

    fn proxy(&self, pass: &GatePass, mut stand_ins: Vec<Secret>) -> Result<Option<Proxy>, ExecError> {
        let (action, rights) = (pass.action(), pass.rights());
        let Some(scratch) = self.host_env.scratch.first().filter(|_| rights.network.uses_proxy()) else {
            return Ok(None);
        };
        stand_ins.extend(self.context.secrets_in_settings().cloned());
        // A tool that has been lent a credential knows where that belongs, and so does a person who approved its use.
        let is_lent = |secret: &Secret| match &secret.file {
            Some(file) => rights.reveal.iter().any(|revealed| file.starts_with(revealed)),
            None => rights.transparent && rights.variables.contains(&secret.name),
        };
        let mut listed = self.context.policy.settings.hosts.clone();
        listed.extend(rights.network.credentials.iter().map(|credential| credential.host.clone()));
        // A server and a wrapped agent are given their keys for the hosts that they are started with.
        if self.streams == Streams::Interactive || matches!(action.operation, Operation::Serve { .. }) {
            listed.extend(rights.network.open.iter().cloned());
        }
        let outbound = Outbound {
            secrets: self.context.secrets_masked_for(pass.effects()).except(is_lent),
            stand_ins,
            listed,
            tunnelled: action.asks.hosts.iter().filter(|host| split_port(host).1.is_some()).cloned().collect(),
            is_understood: rights.transparent,
            jobs: self.jobs.clone(),
            spool: self.engine.folders.state.clone(),
        };
        let temporary_hosts = self.connection.map(|connection| connection.temporary_hosts.clone()).unwrap_or_default();
        let authorizer = self.egress_authorizer.clone();
        Ok(Some(Proxy::start(rights, &spare_scratch(scratch)?, authorizer, temporary_hosts, outbound)?))
    }

    /// Starts the check for a command that could reach a remote with a push.
    fn push_check(&self, pass: &GatePass) -> io::Result<Option<PushCheck>> {
        let (rights, network) = (pass.rights(), &pass.rights().network);
        let sends = |effect: &&Effect| effect.kind.is_outward() && effect.kind != EffectKind::Fetch;
        let remote =
            pass.effects().iter().filter(sends).find(|effect| ["git", "gh", "glab"].contains(&effect.program.as_str()));
        let has_open_hosts = !(network.open.is_empty() && network.direct.is_empty() && network.local.is_empty());
        let could_push = !rights.transparent && (has_open_hosts || rights.uncontained || !rights.write.is_empty());
        let Some(command) =
            self.running_command.clone().filter(|_| !rights.isolated && (remote.is_some() || could_push))
        else {
            return Ok(None);
        };
        let remote = remote.filter(|effect| effect.place != Place::Unknown).map_or("a remote", |effect| &effect.target);
        let authorizer = command.push_authorizer(start_of(remote, 200));
        PushCheck::start(&self.engine.folders.state, self.context.secrets().clone(), authorizer)
    }
}
