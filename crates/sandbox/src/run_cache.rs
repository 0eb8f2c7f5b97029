//! Gives code that aforge does not see into a cache of its own.

use std::ffi::OsString;

use aforge_core::Rights;
use aforge_inspect::{HostEnv, real_path};

use crate::Layout;

/// These are too large to fetch twice, or hold what the person has installed. Commands reach the person's own by a link.
const LINKED: [&str; 8] =
    ["ms-playwright", "puppeteer", "Cypress", "electron", "prisma", "huggingface", "torch", "pypoetry"];

impl Layout {
    /// Makes the runs' cache writable, and returns the variables that name it. Without it, tools keep no cache.
    ///
    /// Each of the variables in `redirects` is given a folder of its own there.
    pub fn add_run_cache(
        &mut self,
        rights: &Rights,
        host_env: &HostEnv,
        redirects: &[&str],
    ) -> Vec<(OsString, OsString)> {
        if rights.transparent {
            return Vec::new();
        }
        let folder = host_env.run_cache();
        if std::fs::create_dir_all(&folder).is_err() || real_path(&folder) != folder {
            tracing::debug!(?folder, "could not make the runs' cache");
            return Vec::new();
        }
        for name in LINKED {
            let own = folder.with_file_name(name);
            if own.is_dir() {
                // This fails if the link is there already, or if a run has made a cache of that name.
                let _ = std::os::unix::fs::symlink(own, folder.join(name));
            }
        }
        self.writable.push(folder.clone());
        let redirected = redirects.iter().map(|name| (name.into(), folder.join(name.to_ascii_lowercase()).into()));
        redirected.chain([("XDG_CACHE_HOME".into(), folder.clone().into())]).collect()
    }
}
