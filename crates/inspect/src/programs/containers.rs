//! `docker run`, whose mounts carry a container's effects back to this machine. The rest is in `tools/docker.toml`.

use aforge_core::{EffectKind, Place};

use super::Call;
use crate::args::Args;
use crate::shell::{ExecutionHost, Scope};
use crate::text::UNKNOWN;
use crate::walk::Walk;

const RUN_VALUES: &str = "-v --volume --mount -e --env --env-file -w --workdir -p --publish --name --network --net -u --user
    --entrypoint --platform -l --label -m --memory --cpus --restart -h --hostname --add-host --device --cap-add --cap-drop
    --pid --ipc --gpus --security-opt --tmpfs --volumes-from --pull --shm-size --userns --health-cmd --log-driver --ulimit";

pub(super) fn engine(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let words = if call.name.ends_with("-compose") {
        [&["compose".to_owned()], call.words].concat()
    } else {
        call.words.to_vec()
    };
    let engine = Call { name: "docker", words: &words, input: call.input };
    let output = walk.built_in_tool(&engine).unwrap_or_else(|| walk.unknown_program(call));
    let global = Args::parse_leading(&words, "-H --host -c --context --config -l");
    if let ["run" | "create", ..] | ["container", "run" | "create", ..] = global.operands().as_slice() {
        let words = global.words_from(if global.operand(0) == Some("container") { 2 } else { 1 });
        run(walk, &Args::parse_leading(words, RUN_VALUES), call);
    } else if global.operand(0) == Some("compose") {
        compose(
            walk,
            &Args::parse_leading(
                global.words_from(1),
                "-f --file -p --project-name --profile --env-file --project-directory",
            ),
        );
    }
    output
}

/// A compose file can mount anything into a container, and the agent can write one.
fn compose(walk: &mut Walk<'_>, args: &Args<'_>) {
    let defaults = ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];
    let has_file = args.has("-f --file")
        || !walk.scope.is_local()
        || defaults.iter().any(|file| walk.exists(file) || walk.exists(&format!("../{file}")));
    if has_file && matches!(args.operand(0), Some("up" | "run" | "create" | "watch")) {
        let why = "starts what a compose file describes, outside the sandbox and with any mounts that it names";
        walk.explaining(why, "allow this command in aforge.toml", |walk| walk.contact(EffectKind::Change, "docker"));
    }
}

/// A container is started by a daemon outside the sandbox, so a mount is a way round it and round the snapshot.
fn run(walk: &mut Walk<'_>, args: &Args<'_>, call: &Call<'_>) {
    let opens_host = args.values("--pid --ipc --userns --network --net").contains(&"host");
    if opens_host || args.has("--privileged --device --cap-add --security-opt --volumes-from") {
        walk.emit(EffectKind::Elevate, call.name, Place::Outside).detail =
            Some("gives a container power over this machine".to_owned());
    }
    let mut mounts = Vec::new();
    for (outer, inner, read_only) in mounts_in(args) {
        let is_volume = !outer.starts_with(['/', '.', '\0']);
        for real in walk.resolve(outer, true).into_iter().filter(|_| !is_volume) {
            let holds_secrets =
                walk.host_env.hidden.iter().chain(&walk.host_env.own).any(|hidden| hidden.starts_with(&real));
            let place = walk.place(&real);
            if holds_secrets || real.ends_with(".sock") || real.starts_with("/run") {
                walk.emit(EffectKind::Elevate, &real, Place::Outside).detail =
                    Some("hands credentials or a socket to a container".to_owned());
            }
            walk.look(&real);
            if !read_only {
                walk.emit(EffectKind::Edit, &real, if place == Place::Repository { Place::Project } else { place });
                mounts.push((inner.to_owned(), real));
            }
        }
    }
    let entry = args.value("--entrypoint").map(str::to_owned);
    let command: Vec<String> = entry.into_iter().chain(args.words_from(1).iter().cloned()).collect();
    let (start, folder) = (walk.effects.len(), args.value("-w --workdir").unwrap_or("/"));
    walk.within(Scope::in_folder(ExecutionHost::Container(mounts.into()), folder), |walk| {
        walk.program(&command, call.input.or(Some(UNKNOWN)))
    });
    // Whatever else happens in there is gone with the container.
    let inside = walk.effects.split_off(start);
    let outlasts = |kind: EffectKind| {
        kind.changes_files() || (kind.is_outward() && kind != EffectKind::Fetch) || kind == EffectKind::Unparsed
    };
    walk.effects.extend(inside.into_iter().filter(|effect| outlasts(effect.kind) || effect.kind == EffectKind::Invoke));
}

/// Each mount's outer path, inner path, and whether it is read-only.
fn mounts_in<'a>(args: &Args<'a>) -> Vec<(&'a str, &'a str, bool)> {
    let short = args.values("-v --volume").into_iter().filter_map(|volume| {
        let mut parts = volume.split(':');
        Some((
            parts.next()?,
            parts.next()?,
            parts.next().is_some_and(|options| options.split(',').any(|option| option == "ro")),
        ))
    });
    let long = args.values("--mount").into_iter().filter_map(|mount| {
        let field = |names: &[&str]| {
            mount.split(',').filter_map(|field| field.split_once('=')).find(|(name, _)| names.contains(name))
        };
        let read_only = mount.split(',').any(|field| field == "readonly" || field == "ro");
        Some((field(&["source", "src"])?.1, field(&["target", "dst", "destination"])?.1, read_only))
    });
    short.chain(long).collect()
}
