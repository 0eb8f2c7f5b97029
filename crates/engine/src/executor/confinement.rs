//! Sets up the sandbox for one command: its files, its variables, its proxy and its broker.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use aforge_core::{Operation, Rights, Secret, Tier, is_loopback, mask_secrets, split_port};
use aforge_sandbox::{
    Broker, JobEntry, JournalScope, Layout, Masking, Outbound, Proxy, SandboxSpec, SpecInput, StartInput, Streams,
    Supervised, private_tmux, spare_scratch,
};
use aforge_snapshot::Recorder;
use aforge_vault::Unsynced;

use super::databases::follows_databases;
use super::{ExecError, Executor};
use crate::{GatePass, PERSON, openings};

const JAVA_BUILD_FILES: [&str; 3] = ["pom.xml", "gradlew", "mvnw"];

/// The files and the variables that a command finds around it.
#[derive(Default)]
pub(super) struct Surroundings {
    layout: Layout,
    pub variables: Vec<(OsString, OsString)>,
    /// The variables have stand-ins for these secrets.
    pub stand_ins: Vec<Secret>,
}

impl Executor<'_> {
    /// Starts the command. Returns it with its layout, which says afterwards what was kept from it.
    pub(super) fn start(
        &self,
        pass: &GatePass,
        argv: Vec<String>,
        journal: Option<JournalScope>,
        recorder: Option<&Recorder>,
    ) -> Result<(Supervised, Layout), ExecError> {
        let (action, tier) = (pass.action(), pass.tier());
        let mut rights = pass.rights().clone();
        for opening in self.given.opened.always.iter().chain(&self.given.opened.once) {
            openings::add_to(&mut rights, opening);
        }
        let user = self.user(&rights);
        let is_contained = tier != Tier::Uncontained && !rights.isolated;
        let has_no_git_logins = is_contained && self.keep_git_logins_out(pass, &mut rights, &user);
        let rights = &rights;

        let mut surroundings = Surroundings::default();
        if is_contained {
            // Only the journal can save a file that the mirror does not hold, so without one such files are read-only.
            let unwatched = recorder.filter(|_| journal.is_none());
            let unsaved = unwatched.map(|recorder| recorder.unsaved.as_slice()).unwrap_or_default();
            surroundings = self.surroundings(pass, rights, unsaved)?;
            self.add_github_login(pass, &user, &mut surroundings)?;
        }
        let Surroundings { mut layout, variables, stand_ins } = surroundings;
        let broker = self.broker(pass, rights, user, recorder)?;
        for path in broker.iter().flat_map(|broker| [&broker.helpers, &broker.program]) {
            if layout.conceals(path) {
                layout.revealed.push(path.clone());
            }
        }
        let masking = self.masking(pass);
        let mut proxy = None;
        if let Some(scratch) = self.host_env.scratch.first().filter(|_| is_contained && rights.network.uses_proxy()) {
            let mut outbound = self.outbound(pass, rights, &masking, stand_ins);
            outbound.door = broker.as_ref().map(|broker| broker.door.clone());
            if has_no_git_logins || !rights.transparent {
                let over_http = pass.effects().iter().filter(|effect| effect.remote.is_some() && effect.web);
                outbound.git_hosts = over_http.map(|effect| effect.target.clone()).collect();
            }
            let temporary_hosts = self.connection.map(|it| it.temporary_hosts.clone()).unwrap_or_default();
            let authorizer = self.egress_authorizer.clone();
            proxy = Some(Proxy::start(rights, &spare_scratch(scratch)?, authorizer, temporary_hosts, outbound)?);
        }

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
        spec.reach.announces = follows_databases(pass);
        spec.has_terminal |= masking.needs_terminal(self.streams);
        spec.reach.broker_port = broker.as_ref().map(|broker| broker.port);
        spec.env.extend(variables);
        spec.env.extend(broker.iter().flat_map(Broker::variables));
        self.add_callers_variables(pass, &mut spec);

        let command = mask_secrets(&action.operation.command_line().chars().take(1000).collect::<String>());
        let mut entry = JobEntry::new(self.jobs, pass.run(), pass.project().cloned(), command, tier);
        entry.cancellation = self.cancellation.cloned();
        // A record that the journal fills has nothing in it yet.
        let stored = recorder.filter(|recorder| !recorder.is_complete()).map(|recorder| recorder.store().unsynced());
        let sync = || pass.unsynced().into_iter().chain(&stored).try_for_each(Unsynced::sync).map_err(io::Error::other);
        let input = StartInput {
            spec: &spec,
            streams: self.streams,
            connection: self.connection,
            proxy,
            broker,
            service_authorizer: self.service_authorizer.take(),
            masking,
            network: rights.network.clone(),
            entry,
            log,
        };
        Ok((Supervised::start(input, sync)?, spec.layout))
    }

    /// Describes a sandbox that has no network, and in which only `remote` and scratch space can be written.
    pub(super) fn sandbox_for_remote(&self, pass: &GatePass, remote: PathBuf) -> Result<SandboxSpec, ExecError> {
        let limits = pass.rights().limits;
        let rights = &Rights { write: vec![remote], transparent: true, limits, ..Rights::default() };
        let Surroundings { layout, variables, .. } = self.surroundings(pass, rights, &[])?;
        let mut spec = SandboxSpec::new(SpecInput {
            argv: Vec::new(),
            cwd: "/".into(),
            rights,
            tier: pass.tier(),
            layout,
            proxy: None,
            streams: Streams::Captured,
            timeout: self.timeout,
        });
        spec.env.extend(variables);
        Ok(spec)
    }

    fn surroundings(&self, pass: &GatePass, rights: &Rights, unsaved: &[PathBuf]) -> Result<Surroundings, ExecError> {
        let tier = pass.tier();
        let mut layout = Layout::of(rights, self.host_env, tier, unsaved)?;
        let mut variables = layout.add_run_cache(rights, self.host_env, &self.redirected_variables(pass));
        if self.connection.is_some() && tier == Tier::Bubblewrap {
            layout.freeze_guarded_files(self.host_env);
        }
        let concealment = self.context.concealment(pass.action(), pass.effects(), &self.engine.folders.state)?;
        variables.extend(layout.conceal(concealment, rights, self.host_env, tier));
        let secret = self.context.secret_variables(&[rights.variables.as_slice(), &self.given.variables].concat());
        variables.extend(secret.values.into_iter().map(|(name, value)| (name.into(), value.into())));
        variables.extend(self.variables_for_own_processes(pass, &mut layout)?);
        Ok(Surroundings { layout, variables, stand_ins: secret.stand_ins })
    }

    /// Returns the variables that send a tool to the runs' cache. A command that names the person's folder means that one.
    fn redirected_variables(&self, pass: &GatePass) -> Vec<&str> {
        let mut variables = Vec::new();
        for (usual, variable) in self.context.tools.redirects() {
            let persons = self.host_env.env.get(variable).map_or_else(|| self.host_env.home.join(usual), PathBuf::from);
            if !pass.effects().iter().any(|effect| Path::new(&effect.target).starts_with(&persons)) {
                variables.push(variable);
            }
        }
        variables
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

    /// Returns what the proxy must know of the run, apart from its use of git.
    fn outbound(&self, pass: &GatePass, rights: &Rights, masking: &Masking, mut stand_ins: Vec<Secret>) -> Outbound {
        let action = pass.action();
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
        let local_reads = rights.network.read.iter().filter(|host| is_loopback(host) && !rights.transparent);
        Outbound {
            secrets: masking.secrets.except(is_lent),
            stand_ins,
            named_registries: if rights.network.sources { self.context.named_registries() } else { Vec::new() },
            listed,
            tunnelled: action.asks.hosts.iter().filter(|host| split_port(host).1.is_some()).cloned().collect(),
            is_understood: rights.transparent,
            jobs: self.jobs.clone(),
            spool: self.engine.folders.state.clone(),
            door: None,
            local_reads: local_reads.cloned().collect(),
            uses_java: self.uses_java(pass),
            git_hosts: Vec::new(),
            // No checkpoint would be taken for a connection that the proxy made.
            doubted: self.context.hosts_denied_to_agent(&pass.action().actor, pass.effects()),
            is_only_direct: aforge_databases::is_database_port,
        }
    }
}
