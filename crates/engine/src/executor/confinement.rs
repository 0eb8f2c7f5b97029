//! Sets up the sandbox for one command: its files, its variables, its proxy and its broker.

use std::ffi::OsString;
use std::io;

use aforge_core::{Operation, Secret, Tier, is_loopback, mask_secrets, split_port};
use aforge_sandbox::{
    Broker, JobEntry, JournalScope, Layout, Masking, Outbound, Proxy, SandboxSpec, SpecInput, StartInput, Streams,
    Supervised, private_tmux, spare_scratch,
};
use aforge_snapshot::Recorder;
use aforge_vault::Unsynced;
use std::path::Path;

use super::{ExecError, Executor};
use crate::{GatePass, PERSON, openings};

const JAVA_BUILD_FILES: [&str; 3] = ["pom.xml", "gradlew", "mvnw"];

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
        let (action, tier) = (pass.action(), pass.tier());
        let rights = &mut pass.rights().clone();
        self.given
            .opened
            .always
            .iter()
            .chain(&self.given.opened.once)
            .for_each(|opening| openings::add_to(rights, opening));
        let mut layout = Layout::default();
        let mut stand_ins = Vec::new();
        let mut variables: Vec<(OsString, OsString)> = Vec::new();
        if tier != Tier::Uncontained && !rights.isolated {
            layout = Layout::of(rights, self.host_env, tier, unsaved)?;
            variables = layout.add_run_cache(rights, self.host_env);
            if self.connection.is_some() && tier == Tier::Bubblewrap {
                layout.freeze_guarded_files(self.host_env);
            }
            let concealment = self.context.concealment(action, pass.effects(), &self.engine.folders.state)?;
            variables.extend(layout.conceal(concealment, rights, self.host_env, tier));
            let secret = self.context.secret_variables(&[rights.variables.as_slice(), &self.given.variables].concat());
            variables.extend(secret.values.into_iter().map(|(name, value)| (name.into(), value.into())));
            stand_ins = secret.stand_ins;
            variables.extend(self.variables_for_own_processes(pass, &mut layout)?);
            let is_gh_lent = !rights.network.direct.is_empty();
            if let Some(token) = self.github_token(pass, &layout) {
                variables.push((
                    token.name.clone().into(),
                    if is_gh_lent { token.value.clone() } else { token.stand_in() }.into(),
                ));
                stand_ins.extend((!is_gh_lent).then_some(token));
            }
            if rights.git.github.is_some()
                && !is_gh_lent
                && let Some(scratch) = self.host_env.scratch.first()
            {
                // gh stops if it cannot read its own settings, which are hidden with its token.
                variables.push(("GH_CONFIG_DIR".into(), spare_scratch(scratch)?.join("gh").into()));
            }
        }
        let broker = self.broker(pass, &layout, recorder)?;
        for path in broker.iter().flat_map(|broker| [&broker.helpers, &broker.program]) {
            if layout.conceals(path) {
                layout.revealed.push(path.clone());
            }
        }
        let is_contained = tier != Tier::Uncontained && !rights.isolated;
        let proxy = if is_contained { self.proxy(pass, stand_ins, broker.as_ref())? } else { None };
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
        spec.reach.broker_port = broker.as_ref().map(|broker| broker.port);
        spec.env.extend(variables);
        spec.env.extend(broker.iter().flat_map(Broker::variables));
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
            broker,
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

    fn variables_for_own_processes(
        &self,
        pass: &GatePass,
        layout: &mut Layout,
    ) -> io::Result<Vec<(OsString, OsString)>> {
        let names = |program: &str| pass.effects().iter().any(|effect| effect.program == program);
        let mut variables = Vec::new();
        if names("lsof") {
            let mut jobs = self.jobs.list();
            jobs.retain(|job| job.project.as_ref() == pass.project() && job.has_sandbox());
            variables = layout.add_lsof(&jobs, &self.engine.folders.state)?;
        }
        if let Some(scratch) = self.host_env.scratch.first().filter(|_| names("tmux")) {
            variables.extend(private_tmux(scratch, self.context.project().unwrap_or(&pass.action().cwd)));
        }
        Ok(variables)
    }

    /// Says whether the command may start Maven or Gradle.
    fn uses_java(&self, pass: &GatePass) -> bool {
        let is_of_java = |name: &str| name.starts_with("mvn") || name.starts_with("gradle");
        let has_build_file = |folder: &Path| JAVA_BUILD_FILES.iter().any(|name| folder.join(name).exists());
        pass.effects().iter().any(|effect| is_of_java(&effect.program))
            || self.context.project().is_some_and(has_build_file)
    }

    /// A person at a terminal sees the real values, and so does one who has wrapped a whole agent there.
    fn masking(&self, pass: &GatePass) -> Masking {
        let is_persons = pass.action().actor.name == PERSON || self.streams == Streams::Interactive;
        Masking { secrets: self.context.secrets_masked_for(pass.effects()), covers_terminal: !is_persons }
    }

    fn proxy(
        &self,
        pass: &GatePass,
        mut stand_ins: Vec<Secret>,
        broker: Option<&Broker>,
    ) -> Result<Option<Proxy>, ExecError> {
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
        let over_http =
            pass.effects().iter().filter(|effect| effect.remote.is_some() && effect.web && !rights.transparent);
        let outbound = Outbound {
            secrets: self.context.secrets_masked_for(pass.effects()).except(is_lent),
            stand_ins,
            listed,
            tunnelled: action.asks.hosts.iter().filter(|host| split_port(host).1.is_some()).cloned().collect(),
            is_understood: rights.transparent,
            jobs: self.jobs.clone(),
            spool: self.engine.folders.state.clone(),
            door: broker.map(|broker| broker.door.clone()),
            local_reads: rights
                .network
                .read
                .iter()
                .filter(|host| is_loopback(host) && !rights.transparent)
                .cloned()
                .collect(),
            uses_java: self.uses_java(pass),
            git_hosts: over_http.map(|effect| effect.target.clone()).collect(),
        };
        let temporary_hosts = self.connection.map(|connection| connection.temporary_hosts.clone()).unwrap_or_default();
        let authorizer = self.egress_authorizer.clone();
        Ok(Some(Proxy::start(rights, &spare_scratch(scratch)?, authorizer, temporary_hosts, outbound)?))
    }
}
