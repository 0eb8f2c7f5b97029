//! `aforge deploy`: each release gets a folder of its own, and the link `current` names the one in use.

use std::path::Path;

use aforge_engine::ProjectContext;
use aforge_judge::Deployment;

use super::audit::add_audit;
use super::build::{Subjects, add_build, local_image};
use super::{Chain, Kind, quoted};
use crate::manifest::{OnSevere, Step};
use crate::{Plan, PlanError};

const DEFAULT_HEALTH_TRIES: u32 = 5;
const EXAMPLE: &str = "add [deploy] to aforge.toml, with `source`, `to` and `health`, or with `image`";

/// Where the releases are.
struct Target {
    host: Option<String>,
    folder: String,
}

/// It is to run at the project's root.
pub fn deploy_plan(context: &ProjectContext) -> Result<Plan, PlanError> {
    let invalid = |why: &str| PlanError::Invalid(format!("cannot deploy: {why}"));
    context.config_error.as_deref().map_or(Ok(()), |config_error| Err(invalid(config_error)))?;
    let (settings, root) = context.deployment().zip(context.project()).ok_or_else(|| invalid(EXAMPLE))?;
    flaw_in(settings).map_or(Ok(()), |flaw| Err(invalid(flaw)))?;
    let (mut chain, target) =
        (Chain::default(), settings.to.as_deref().map(|to| Target::of(to.trim(), context.home(), root)));

    let kind = settings.image.as_ref().map(|_| Kind::Docker).or(Kind::of(root).filter(|kind| *kind != Kind::Docker));
    if let Some(kind) = kind.filter(|_| settings.build != Some(false)) {
        add_build(
            &mut chain,
            root,
            kind,
            Subjects::Shipped(if kind == Kind::Docker { &[] } else { settings.source.as_slice() }),
        );
    }
    if settings.audit != Some(false) {
        add_audit(&mut chain, root, OnSevere::Wait);
    }
    if let Some(image) = settings.image.as_deref().map(quoted) {
        let push = format!("docker tag {} {image} && docker push {image}", local_image(root));
        chain.then(Step { lease: true, ..Step::new("push", &push) });
    }
    let there = |command: &str| target.as_ref().map_or_else(|| command.to_owned(), |target| target.command(command));
    // A mistake in it would fail the rollback's reload too.
    if let Some(file) = settings.caddy.as_deref().filter(|file| !file.ends_with(".json")) {
        chain.then(Step::new(
            "caddyfile",
            &format!("{} > /dev/null", there(&format!("caddy adapt --config {}", quoted(file)))),
        ));
    }
    let restart = restart_of(settings).map(|command| there(&command));
    if let Some((target, source)) = target.as_ref().zip(settings.source.as_deref()) {
        target.add_release(&mut chain, source, restart.clone());
    }
    let rollback = target.as_ref().map(|_| ": the old release is restarted once the link is back".to_owned());
    restart
        .into_iter()
        .for_each(|restart| chain.then(Step { rollback: rollback.clone(), ..Step::new("restart", &restart) }));
    if let Some(url) = settings.health.as_deref().map(quoted) {
        let retry = settings.health_tries.map_or(DEFAULT_HEALTH_TRIES, Into::into) - 1;
        let check = format!("curl --fail --silent --show-error --max-time 10 --output /dev/null {url}");
        chain.then(Step { retry, ..Step::new("health", &check) });
    }
    let mut plan = chain.named("deploy")?;
    let place = target.map(|target| target.name()).or(settings.image.clone());
    plan.manifest.lock = place.map(|place| format!("the deployment to {place}"));
    Ok(plan)
}

fn flaw_in(settings: &Deployment) -> Option<&'static str> {
    let Deployment { source, to, restart, caddy, caddy_admin, health, image, .. } = settings;
    let words = [source, to, restart, caddy, caddy_admin, health, image];
    let flaws = [
        (
            words.into_iter().flatten().any(|word| word.trim().is_empty() || word.trim().starts_with('-')),
            "a setting under [deploy] is empty, or begins with -",
        ),
        (source.is_some() != to.is_some(), "[deploy] needs both `source` and `to`"),
        (caddy_admin.as_ref().is_some_and(|address| address.contains("://")), "`caddy_admin` is HOST:PORT"),
        (to.is_none() && image.is_none(), EXAMPLE),
        (
            health.as_ref().is_some_and(|url| !["http://", "https://"].iter().any(|start| url.starts_with(start))),
            "`health` under [deploy] is an http or https address",
        ),
        (settings.health_tries.is_some_and(|tries| tries.get() > 20), "`health_tries` under [deploy] is at most 20"),
    ];
    flaws.into_iter().find_map(|(is_so, flaw)| is_so.then_some(flaw))
}

fn restart_of(settings: &Deployment) -> Option<String> {
    let service = settings.restart.as_deref().map(|unit| format!("systemctl restart {}", quoted(unit)));
    let admin =
        settings.caddy_admin.as_deref().map(|address| format!(" --address {}", quoted(address))).unwrap_or_default();
    let caddy = settings.caddy.as_deref().map(|file| format!("caddy reload --force --config {}{admin}", quoted(file)));
    service.into_iter().chain(caddy).reduce(|first, second| format!("{first} && {second}"))
}

impl Target {
    fn of(to: &str, home: &Path, root: &Path) -> Self {
        match to.split_once(':').filter(|(host, _)| !host.contains('/')) {
            Some((host, folder)) => {
                let folder = Path::new(".").join(folder.trim_start_matches("~/"));
                Self { host: Some(host.to_owned()), folder: folder.to_string_lossy().trim_end_matches('/').to_owned() }
            }
            None => {
                let folder = to.strip_prefix("~/").map_or_else(|| root.join(to), |rest| home.join(rest));
                Self { host: None, folder: folder.to_string_lossy().trim_end_matches('/').to_owned() }
            }
        }
    }

    /// Two projects that deploy to one place get one name for it, however their settings spell it.
    fn name(&self) -> String {
        match &self.host {
            Some(host) => format!("{}:{}", host.rsplit('@').next().unwrap_or(host).to_lowercase(), self.folder),
            None => aforge_inspect::real_path(Path::new(&self.folder)).to_string_lossy().into_owned(),
        }
    }

    /// The plan's id is filled in on this machine.
    fn command(&self, command: &str) -> String {
        let Some(host) = &self.host else { return command.to_owned() };
        format!(
            "ssh {} {}",
            quoted(host),
            command.split("$PLAN_ID").map(quoted).collect::<Vec<_>>().join("\"$PLAN_ID\"")
        )
    }

    fn add_release(&self, chain: &mut Chain, source: &str, restart: Option<String>) {
        let (folder, source) = (quoted(&self.folder), quoted(&Path::new(".").join(source).join("").to_string_lossy()));
        let host = self.host.as_deref().map(|host| format!("{}:", quoted(host))).unwrap_or_default();
        let upload =
            format!("rsync -rlpt --mkpath --exclude .git --exclude '.env*' {source} {host}{folder}/releases/$PLAN_ID/");
        chain.then(Step::new("upload", &upload));

        // Rollbacks run in reverse, so the old release's restart belongs to the step before the switch.
        let previous = format!("{folder}/releases/$PLAN_ID.previous");
        let remember = format!("if test -L {folder}/current; then cp -PT {folder}/current {previous}; fi");
        chain.then(Step { rollback: restart, ..Step::new("remember", &self.command(&remember)) });
        let switch = format!("ln -sfnT releases/$PLAN_ID {folder}/next && mv -T {folder}/next {folder}/current");
        let back =
            format!("if test -L {previous}; then mv -T {previous} {folder}/current; else rm {folder}/current; fi");
        // A later release may have taken over.
        let back = format!("if test \"$(readlink {folder}/current)\" = releases/$PLAN_ID; then {back}; fi");
        chain.then(Step { rollback: Some(self.command(&back)), ..Step::new("switch", &self.command(&switch)) });
    }
}
