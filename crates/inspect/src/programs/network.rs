//! Programs that reach other hosts: what they fetch, what they send, and what they run there.

use aforge_core::{EffectKind, Place, is_loopback, split_port};

use super::Call;
use crate::args::Args;
use crate::shell::{ExecutionHost, Scope};
use crate::text::{DOWNLOADED, UNKNOWN, among, base_name, is_known};
use crate::walk::Walk;

const CURL_BODIES: &str =
    "-d --data --data-raw --data-binary --data-ascii --data-urlencode --json -F --form --form-string";
const CURL_OTHER_VALUES: &str = "-X --request -H --header -o --output -T --upload-file -u --user -A --user-agent -e
    --referer -b --cookie -c --cookie-jar -m --max-time --connect-timeout --retry --retry-delay -w --write-out -x --proxy
    -K --config -D --dump-header --url --resolve --cacert -E --cert --key -r --range -C --continue-at --limit-rate
    --max-redirs --output-dir --unix-socket --proto -z";
const WEB_CLIENTS: &str = "curl wget http https xh aforge";
const SSH_VALUES: &str = "-B -b -c -D -E -e -F -I -i -J -L -l -m -O -o -p -Q -R -S -W -w";

/// The `host` or `host:port` in a URL, in `user@host:path`, or standing alone.
pub(crate) fn host_of(address: &str) -> &str {
    let authority =
        address.split_once("://").map_or(address, |(_, rest)| rest).split(['/', '?', '#']).next().unwrap_or_default();
    let host = authority.rsplit('@').next().unwrap_or_default();
    match host.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_err() && !host.ends_with(']') => name,
        _ => host,
    }
}

impl Walk<'_> {
    pub(crate) fn contact(&mut self, kind: EffectKind, address: &str) {
        let host = host_of(address).to_ascii_lowercase();
        let ((name, port), is_here) = (split_port(&host), is_loopback(&host));
        let web =
            address.starts_with("http://") || address.starts_with("https://") || among(&self.program, WEB_CLIENTS);
        let place = match &self.scope.realm {
            ExecutionHost::Local if !is_known(name) => Place::Unknown,
            ExecutionHost::Local if is_here && web && self.program != "aforge" && self.may_serve(port) => {
                Place::Scratch
            }
            ExecutionHost::Local
                if is_here || host.is_empty() || among(name, "docker podman nerdctl docker-compose") =>
            {
                Place::Service
            }
            _ => Place::Remote,
        };
        // Whatever answers at this address hands out the machine's cloud credentials.
        if among(name, "169.254.169.254 169.254.170.2 metadata.google.internal fd00:ec2::254") {
            self.emit(EffectKind::ReadSecret, &host, Place::Remote);
        }
        let host = if let ExecutionHost::Remote(via) = &self.scope.realm { via.to_string() } else { host };
        let effect = self.emit(kind, if host.is_empty() { "localhost" } else { &host }, place);
        effect.web = web;
        effect.carries_text = kind == EffectKind::Fetch && has_room_for_text(address);
    }

    /// A URL that is handed to unseen code. The proxy lets that code read from the host, and no more.
    pub(crate) fn fetch_if_named(&mut self, text: &str) {
        let (url, host) = (text.trim_start_matches("git+"), host_of(text));
        if (url.starts_with("http://") || url.starts_with("https://")) && is_known(host) && !is_loopback(host) {
            self.contact(EffectKind::Fetch, url);
        }
    }

    /// Whether a governed server may be on this port. Such a request gets no right, so it can reach nothing else.
    fn may_serve(&self, port: Option<u16>) -> bool {
        let earlier = || self.effects.iter().rev().take(1024).map(|effect| effect.kind);
        port.is_some_and(|port| self.host_env.jobs.ports.contains(&port))
            || (earlier().any(|kind| kind == EffectKind::Detach) && earlier().any(EffectKind::is_opaque))
    }

    /// Follows a command that runs on another machine. There is no snapshot there, so what is not understood is a change.
    pub(crate) fn on_host(&mut self, address: &str, run: impl FnOnce(&mut Self) -> String) -> String {
        self.contact(EffectKind::Fetch, address);
        let is_local_container = self.effects.last().is_some_and(|contact| contact.place == Place::Service);
        let start = self.effects.len();
        let output = self.within(Scope::in_folder(ExecutionHost::Remote(host_of(address).into()), "/home/~"), run);
        for effect in self.effects.iter_mut().skip(start) {
            if effect.kind == EffectKind::RunCode && is_local_container {
                (effect.kind, effect.target, effect.place) =
                    (EffectKind::Push, host_of(address).to_owned(), Place::Service);
            } else if effect.kind.is_opaque() && effect.kind != EffectKind::Unparsed {
                (effect.kind, effect.target, effect.place) =
                    (EffectKind::Change, host_of(address).to_owned(), Place::Remote);
                effect.detail = Some("runs code there that aforge can neither see into nor contain".to_owned());
            } else if matches!(effect.kind, EffectKind::Administer | EffectKind::Observe) {
                effect.place = Place::Remote;
            }
        }
        if output.is_empty() { output } else { DOWNLOADED.to_owned() }
    }

    pub(super) fn use_ssh(&mut self) {
        if self.scope.is_local() {
            self.uses(EffectKind::UseCredential, &format!("{}/.ssh", self.home()));
            self.uses(EffectKind::UseVariable, "SSH_AUTH_SOCK");
            self.host_env
                .env
                .get("SSH_AUTH_SOCK")
                .into_iter()
                .for_each(|socket| self.uses(EffectKind::UseSocket, socket));
        }
    }

    pub(crate) fn request(&mut self, url: &str, method: &str, uploads: bool) {
        let kind = match method.to_ascii_uppercase().as_str() {
            "DELETE" => EffectKind::Destroy,
            _ if uploads => EffectKind::Send,
            "GET" | "HEAD" | "OPTIONS" => EffectKind::Fetch,
            _ => EffectKind::Change,
        };
        match url.strip_prefix("file://") {
            Some(path) if uploads => self.write(path, UNKNOWN, false),
            Some(path) => drop(self.read(path)),
            None => self.contact(kind, url),
        }
    }
}

/// Says whether an address has a query, a login, or a part that is unknown or longer than a word.
fn has_room_for_text(address: &str) -> bool {
    const MAX_PLAIN_LEN: usize = 200;
    const MAX_WORD_LEN: usize = 24;
    let sent = address.split('#').next().unwrap_or_default();
    let is_long = |word: &str| word.len() > MAX_WORD_LEN;
    !is_known(sent)
        || sent.len() > MAX_PLAIN_LEN
        || (sent.starts_with("http") && sent.contains(['?', '=', '%', '@']))
        || sent.split(|c: char| !c.is_ascii_alphanumeric()).any(is_long)
}

pub(super) fn curl(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, &format!("{CURL_BODIES} {CURL_OTHER_VALUES}"));
    let (bodies, mut files) = (args.values(CURL_BODIES), args.values("-T --upload-file"));
    let named_files = bodies.iter().copied().chain(args.values("-H --header"));
    files.extend(named_files.filter_map(|body| {
        body.strip_prefix('@').or_else(|| Some(body.split_once("=@").or(body.split_once("=<"))?.1))
    }));
    walk.read_all(files.iter().filter_map(|file| file.split(';').next()), None);
    if args.has("-K --config --unix-socket") {
        walk.emit(EffectKind::RunUnknown, "curl", Place::Nowhere);
    }
    let method =
        args.value("-X --request").unwrap_or(if bodies.is_empty() || args.has("-G --get") { "GET" } else { "POST" });
    let uploads = !files.is_empty() || bodies.iter().any(|body| !is_known(body));
    let urls = [args.operands(), args.values("--url")].concat();
    urls.iter().filter(|_| !args.asks_for_help()).for_each(|url| walk.request(url, method, uploads));

    let mut outputs = args.values("-o --output");
    outputs.extend(urls.iter().filter(|_| args.has("-O --remote-name --remote-name-all")).map(|url| base_name(url)));
    outputs.retain(|path| *path != "-");
    walk.in_folder(args.value("--output-dir"), |walk| {
        outputs.iter().for_each(|path| walk.write(path, DOWNLOADED, false))
    });
    args.values("-c --cookie-jar -D --dump-header")
        .iter()
        .filter(|path| **path != "-")
        .for_each(|path| walk.write(path, UNKNOWN, true));
    if outputs.is_empty() { DOWNLOADED } else { UNKNOWN }.to_owned()
}

pub(super) fn wget(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let values = "-O --output-document -P --directory-prefix -o -a -t -T -U -i -e --execute --config -w --header --method --post-data --post-file --body-data --body-file";
    let args = Args::parse(call.words, values);
    if args.has("-e --execute --config") {
        walk.emit(EffectKind::RunUnknown, "a wget setting", Place::Nowhere);
    }
    let files = args.values("--post-file --body-file");
    walk.read_all(files.iter().copied(), None);
    let method = args.value("--method").unwrap_or(if args.has("--post-data") { "POST" } else { "GET" });
    for url in args.operands().into_iter().chain(args.value("-i").map(|_| UNKNOWN)).filter(|_| !args.asks_for_help()) {
        walk.request(url, method, !files.is_empty());
        match args.value("-O --output-document") {
            _ if args.has("--spider") => {}
            Some("-") => {}
            Some(path) => walk.write(path, DOWNLOADED, false),
            // Left to itself, wget picks a new name if this one is taken.
            None => walk.write(
                &format!("{}/{}", args.value("-P --directory-prefix").unwrap_or("."), base_name(url)),
                DOWNLOADED,
                true,
            ),
        }
    }
    DOWNLOADED.to_owned()
}

pub(super) fn ssh(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse_until(call.words, SSH_VALUES, 2);
    let Some(host) = args.operand(0).filter(|_| !args.has("-G -V")) else { return UNKNOWN.to_owned() };
    ssh_options(walk, &args);
    if args.has("-L -R -D -W -w") {
        walk.explaining("opens a tunnel that anything could be sent through", "", |walk| {
            walk.contact(EffectKind::Send, host)
        });
    }
    let command = args.words_from(1).join(" ");
    if !command.is_empty() && call.input.is_some_and(|input| !is_known(input)) {
        walk.contact(EffectKind::Send, host);
    }
    walk.on_host(host, |walk| match call.input {
        _ if !command.is_empty() => walk.script(&command, call.input),
        // `ssh -T git@host` only tries the key.
        None if args.has("-T -N") => UNKNOWN.to_owned(),
        input => walk.script(input.unwrap_or(UNKNOWN), None),
    })
}

/// Some options run a local command, which would then hold the keys.
fn ssh_options(walk: &mut Walk<'_>, args: &Args<'_>) {
    walk.use_ssh();
    let runs_code = |option: &&str| {
        ["command", "provider", "include"].iter().any(|word| option.to_ascii_lowercase().contains(word))
    };
    if args.values("-o").iter().any(runs_code) || args.value("-F -S -I").is_some() {
        walk.emit(EffectKind::RunUnknown, "an ssh option", Place::Nowhere);
    }
}

/// `rsync` and `scp`.
pub(super) fn copy(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let rsync_values =
        "-e --rsh --exclude --include --exclude-from --files-from -f --filter --rsync-path --chmod --bwlimit";
    let args = Args::parse(call.words, if call.name == "scp" { "-c -F -i -J -l -o -P -S" } else { rsync_values });
    let remote = |path: &'_ str| {
        path.split_once(':')
            .filter(|(host, _)| !host.contains('/'))
            .map(|(host, path)| (host.to_owned(), path.to_owned()))
    };
    let mut sources = args.operands();
    for (host, _) in sources.iter().filter_map(|path| remote(path)) {
        ssh_options(walk, &args);
        walk.contact(EffectKind::Fetch, &host);
    }
    if args.values("-e --rsh").iter().any(|shell| !shell.starts_with("ssh") || shell.contains("ommand"))
        || args.has("--rsync-path")
    {
        walk.emit(EffectKind::RunUnknown, "rsync's remote shell", Place::Nowhere);
    }
    let dry = args.asks_for_help() || (call.name == "rsync" && args.has("-n --dry-run --list-only"));
    let Some(destination) = sources.pop().filter(|_| !dry && !sources.is_empty()) else { return UNKNOWN.to_owned() };
    let mirrors = args.flag_names().any(|flag| flag.starts_with("--del"));
    for source in sources {
        if args.has("--remove-source-files") && remote(source).is_none() {
            walk.change(EffectKind::Delete, source);
        }
        let inside = |folder: &str| {
            if source.ends_with('/') { folder.to_owned() } else { format!("{folder}/{}", base_name(source)) }
        };
        if let Some((host, path)) = remote(destination) {
            walk.read(source);
            walk.contact(EffectKind::Send, &host);
            if mirrors {
                walk.on_host(&host, |walk| walk.program(&["rm".to_owned(), inside(&path)], None));
            }
            continue;
        }
        let target = if destination.ends_with('/') || walk.is_folder(destination) {
            inside(destination)
        } else {
            destination.to_owned()
        };
        let made = if remote(source).is_some() {
            Some(crate::files::Made::Text(DOWNLOADED.to_owned()))
        } else {
            walk.copy_of(source)
        };
        if mirrors {
            walk.change(EffectKind::Delete, &target);
        }
        walk.put(&target, made, args.has("--ignore-existing"), true);
    }
    UNKNOWN.to_owned()
}
