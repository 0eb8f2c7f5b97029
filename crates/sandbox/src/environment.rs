//! Builds the environment of a sandboxed command from the caller's own.

use std::ffi::OsString;

use aforge_core::{DATABASE_URL_VARIABLE, Rights, Tier, is_secret_variable};

use crate::Layout;
use crate::proxy::Proxy;
use crate::requests::needs_name_service;

/// Bash runs or reads what these variables name before it runs the command that was judged.
const STARTUP_VARIABLES: [&str; 5] = ["BASH_ENV", "ENV", "SHELLOPTS", "BASHOPTS", "CDPATH"];
/// Some tools will not start without a token, so they get this text in place of the token that the proxy adds.
const PLACEHOLDER_TOKEN: &str = "added-by-aforge";

/// Returns the command's variables. When a name appears twice, the later value wins.
pub(crate) fn build(rights: &Rights, tier: Tier, layout: &Layout, proxy: Option<&Proxy>) -> Vec<(OsString, OsString)> {
    if rights.isolated {
        // With no HOME, an interpreter asks the name service for it, over a socket.
        return vec![("HOME".into(), "/nonexistent".into())];
    }
    let inherited = std::env::vars_os().filter(|(name, _)| is_inherited(&name.to_string_lossy(), rights, tier, proxy));
    if tier == Tier::Uncontained {
        return inherited.collect();
    }

    let mut env: Vec<(OsString, OsString)> = Vec::new();
    if rustix::process::geteuid().is_root() {
        // Without its capabilities root cannot give files away, and tar would fail on trying.
        env.push(("TAR_OPTIONS".into(), "--no-same-owner".into()));
    }
    // Older versions of nyc write their helpers into the home.
    let scratch = layout.spare_scratch.clone().unwrap_or_else(|| "/tmp".into());
    env.push(("SPAWN_WRAP_SHIM_ROOT".into(), scratch.into()));
    env.push(("AFORGE_CONTAINED".into(), "1".into()));
    env.extend(inherited);
    if let Some(folder) = &layout.spare_scratch {
        env.push(("TMPDIR".into(), folder.into()));
    }
    if let Some(proxy) = proxy {
        env.extend(proxy.variables(&rights.network));
    }
    for credential in &rights.network.credentials {
        if let Some(name) = credential.variable() {
            env.push((name.into(), PLACEHOLDER_TOKEN.into()));
        }
    }
    if needs_name_service(&rights.network) {
        // The supervisor cannot see where a datagram goes, so names are looked up over TCP.
        env.push(("RES_OPTIONS".into(), "use-vc".into()));
    }
    env
}

/// Returns whether the command gets the caller's variable `name`.
fn is_inherited(name: &str, rights: &Rights, tier: Tier, proxy: Option<&Proxy>) -> bool {
    if STARTUP_VARIABLES.contains(&name) || name.starts_with("BASH_FUNC_") {
        return false;
    }
    if proxy.is_some() && name.to_ascii_lowercase().ends_with("_proxy") {
        return false;
    }
    if name == DATABASE_URL_VARIABLE {
        return false;
    }
    if tier == Tier::Uncontained {
        return true;
    }
    if rights.concealed.iter().any(|concealed| concealed == name) {
        return false;
    }
    if is_secret_variable(name) {
        return rights.variables.iter().any(|granted| granted == name);
    }
    true
}
