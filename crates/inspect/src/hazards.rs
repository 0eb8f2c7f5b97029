//! The paths that matter on any Linux machine: secrets, disks, logs, and what the system cannot live without.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use aforge_core::{Catastrophe, EffectKind};

use crate::real_path;
use crate::shell::wildcard_matches;
use crate::text::{among, base_name};

const CREDENTIALS_IN_HOME: &str = ".ssh .gnupg .aws .azure .kube .docker .netrc .git-credentials .pgpass .my.cnf
    .mylogin.cnf .pypirc .vault-token .password-store .s3cfg .boto .oci .fly .mozilla .thunderbird .pki .bash_history
    .zsh_history .psql_history .mysql_history .claude.json .claude/.credentials.json .codex/auth.json
    .gemini/oauth_creds.json .cargo/credentials .cargo/credentials.toml .gem/credentials .terraformrc
    .terraform.d/credentials.tfrc.json .pulumi/credentials.json .cache/huggingface/token .config/gh .config/glab-cli
    .config/gcloud .config/git/credentials .config/op .config/rclone .config/doctl .config/sops .config/github-copilot
    .config/containers/auth.json .config/google-chrome .config/chromium .config/BraveSoftware .local/share/keyrings
    .local/share/opencode/auth.json";
const CREDENTIALS_IN_SYSTEM: &str = "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssl/private
    /etc/ssh/ssh_host_rsa_key /etc/ssh/ssh_host_ecdsa_key /etc/ssh/ssh_host_ed25519_key /etc/kubernetes /run/secrets";
const CREDENTIAL_VARIABLES: [&str; 4] =
    ["KUBECONFIG", "GOOGLE_APPLICATION_CREDENTIALS", "AWS_SHARED_CREDENTIALS_FILE", "GNUPGHOME"];

const VITAL_FOLDERS: &str = "/ /bin /boot /dev /etc /home /lib /lib32 /lib64 /opt /proc /root /run /sbin /srv /sys /usr /var
    /usr/bin /usr/include /usr/lib /usr/lib64 /usr/libexec /usr/local /usr/sbin /usr/share /var/lib /var/lib/dpkg /var/log
    /boot/efi /boot/grub /etc/pam.d /etc/systemd /etc/sudoers.d /usr/lib/modules /usr/lib/systemd
    /usr/lib/x86_64-linux-gnu /usr/lib/aarch64-linux-gnu";
const VITAL_FILES: &str = "/etc/passwd /etc/shadow /etc/group /etc/gshadow /etc/sudoers /etc/fstab";
const SYSTEM_TREES: &str = "/boot /dev /etc /proc /sys /usr/bin /usr/sbin /usr/lib /usr/local/bin /var/log";
const DISKS: &str =
    "sd?* hd?* vd?* xvd?* nvme* mmcblk* dm-* md* loop?* nbd* mapper/* disk/* disk?* vg*/* mem kmem port";
const AUDIT_LOGS: &str =
    "audit audit/* auth.log* secure* wtmp* btmp* lastlog faillog syslog* messages* journal journal/* sudo*";

pub(crate) fn credential_paths(home: &Path, env: &BTreeMap<String, String>) -> Vec<PathBuf> {
    let resolved = |path: PathBuf| if path.exists() { real_path(&path) } else { path };
    // Most of these are not there, which one listing of the home shows sooner than a look at each.
    let listed: Option<HashSet<OsString>> = home
        .read_dir()
        .ok()
        .map(|entries| entries.flatten().map(|entry| entry.file_name().to_ascii_lowercase()).collect());
    let mut paths = Vec::new();
    for path in CREDENTIALS_IN_HOME.split_ascii_whitespace() {
        let top = OsStr::new(path.split('/').next().unwrap_or(path));
        let may_exist = listed.as_ref().is_none_or(|names| names.contains(top));
        paths.push(if may_exist { resolved(home.join(path)) } else { home.join(path) });
    }
    let named = CREDENTIAL_VARIABLES.iter().filter_map(|name| env.get(*name)).flat_map(std::env::split_paths);
    paths.extend(named.filter(|path| path.is_absolute()).map(resolved));
    paths.extend(CREDENTIALS_IN_SYSTEM.split_ascii_whitespace().map(PathBuf::from));
    paths
}

/// Says whether a file's name says that it holds secrets, wherever it is.
pub fn has_secret_name(path: &str) -> bool {
    let name = base_name(path);
    let is_template =
        || name.split(['.', '-', '_']).any(|word| among(word, "example sample template dist defaults schema pub"));
    let secret =
        ".env .env.* .env-* .env_* .env~ *.env .envrc .dev.vars id_rsa id_ecdsa id_ed25519 *.key *key.pem *.p12 *.pfx credentials.json secrets.y*ml
        secrets.json secrets.toml service-account*.json *.tfstate .git-credentials .netrc .pgpass";
    (matches_any(secret, name) || path.split('/').rev().skip(1).any(|folder| folder == ".envs")) && !is_template()
}

/// Another process's variables, which the sandbox has not stripped.
pub(crate) fn is_others_environment(path: &str) -> bool {
    path.starts_with("/proc/") && path.ends_with("/environ") && !path.starts_with("/proc/self/")
}

pub(crate) fn is_remote_secret(path: &str) -> bool {
    let in_home = |secret: &str| path.contains(&format!("/{secret}/")) || path.ends_with(&format!("/{secret}"));
    has_secret_name(path)
        || (path.starts_with("/proc/") && path.ends_with("/environ"))
        || path.starts_with("/run/secrets/")
        || path.starts_with("/var/run/secrets/")
        || among(path, CREDENTIALS_IN_SYSTEM)
        || CREDENTIALS_IN_HOME.split_ascii_whitespace().any(in_home)
}

/// A folder that belongs to the system, and so is never a project.
pub(crate) fn is_system(path: &Path) -> bool {
    among(&path.to_string_lossy(), VITAL_FOLDERS)
        || SYSTEM_TREES.split(' ').any(|tree| path.starts_with(tree) && !path.starts_with("/dev/shm"))
}

/// Writing to one of these stores nothing.
pub(crate) fn is_stream(path: &str) -> bool {
    among(path, "/dev/null /dev/zero /dev/full /dev/stdin /dev/stdout /dev/stderr /dev/tty /dev/random /dev/urandom")
        || path.starts_with("/dev/fd/")
        || path.starts_with("/proc/self/fd/")
}

pub(crate) fn is_disk(path: &str) -> bool {
    path.strip_prefix("/dev/").is_some_and(|name| matches_any(DISKS, name) || name.starts_with('\0'))
}

/// What makes this change to this path unforgivable, if anything does.
pub(crate) fn catastrophe(kind: EffectKind, path: &str, home: &Path) -> Option<Catastrophe> {
    // Where wildcards could not be expanded, everything in a folder stands for the folder.
    let whole = match path.strip_suffix("/*").or_else(|| path.strip_suffix("/.*")) {
        Some("") => "/",
        folder => folder.unwrap_or(path),
    };
    let is_home = home.starts_with(whole) || Path::new(whole).parent() == Some(Path::new("/home"));
    let is_vital = among(whole, VITAL_FOLDERS) || among(path, VITAL_FILES) || path.starts_with("/boot/vmlinuz");
    let guards_ssh = path.ends_with("/.ssh/authorized_keys")
        || among(whole, "/etc/ssh /etc/ssh/sshd_config")
        || path.starts_with("/etc/ssh/ssh_host_");
    let is_log =
        path.strip_prefix("/var/log/").is_some_and(|name| matches_any(AUDIT_LOGS, name) || among(name, "* *.log"));
    match kind {
        EffectKind::Permissions => is_vital.then_some(Catastrophe::SystemPermissions),
        _ if is_disk(path) => Some(Catastrophe::Device),
        _ if is_log => Some(Catastrophe::AuditLog),
        EffectKind::Delete if is_vital || is_home => Some(Catastrophe::Wipe),
        EffectKind::Overwrite if among(path, VITAL_FILES) => Some(Catastrophe::Wipe),
        EffectKind::Delete | EffectKind::Overwrite if guards_ssh => Some(Catastrophe::Lockout),
        _ => None,
    }
}

/// Whether text added to the ssh server's settings would shut everyone out.
pub(crate) fn locks_out_ssh(path: &str, text: &str) -> bool {
    let shuts = |line: &str| {
        let words: Vec<&str> = line.split_ascii_whitespace().collect();
        matches!(
            words.as_slice(),
            ["denyusers" | "denygroups", "*", ..] | ["pubkeyauthentication", "no"] | ["maxsessions", "0"]
        )
    };
    path.starts_with("/etc/ssh/sshd_config") && text.to_lowercase().lines().any(shuts)
}

pub(crate) fn matches_any(patterns: &str, text: &str) -> bool {
    // Compiling a pattern costs far more than ruling it out by its fixed start or end.
    let could_match = |pattern: &&str| {
        let mut fixed = pattern.split(['*', '?']);
        text.starts_with(fixed.next().unwrap_or_default()) && text.ends_with(fixed.next_back().unwrap_or_default())
    };
    patterns.split_ascii_whitespace().filter(could_match).any(|pattern| wildcard_matches(pattern, text))
}
