//! Where a package manager puts what it installs for every project.
//!
//! Once that is approved it runs in the sandbox, with these folders. If it needs another, the refusal raises a ticket.

use std::path::{Path, PathBuf};

use aforge_core::{EffectKind, Place};

use crate::walk::Walk;
use crate::{real_path, settings_text};

impl Walk<'_> {
    /// Emits the effects of an installation by `manager`.
    pub(crate) fn install(&mut self, manager: &str) {
        let mut folders = if self.scope.is_local() { self.folders_of(manager) } else { Vec::new() };
        // A version manager such as pyenv renews its shims after each installation.
        if !folders.is_empty() {
            folders.extend(self.folder_of(manager).filter(|folder| folder.ends_with("shims")));
        }
        if folders.is_empty() {
            let place = if self.scope.is_local() { Place::Nowhere } else { Place::Remote };
            self.emit(EffectKind::Administer, manager, place);
        }
        for folder in folders {
            self.change_within(EffectKind::Edit, &folder.to_string_lossy());
        }
    }

    fn folders_of(&self, manager: &str) -> Vec<PathBuf> {
        let in_home = |path: &str| self.host_env.home.join(path);
        let named = |variable: &str| self.variable(variable).map(PathBuf::from).filter(|path| path.is_absolute());
        let named_or = |variable: &str, usual: &str| named(variable).unwrap_or_else(|| in_home(usual));
        let data = named_or("XDG_DATA_HOME", ".local/share");
        let programs = in_home(".local/bin");
        match manager {
            "npm" => {
                let by_variable = named("NPM_CONFIG_PREFIX").or_else(|| named("npm_config_prefix"));
                let named = by_variable.or_else(|| self.prefix_in_npmrc());
                if let Some(versions) = self.versions_of("node").filter(|_| named.is_none()) {
                    return vec![versions];
                }
                let prefix = named.or_else(|| self.prefix_of("node"));
                prefix
                    .iter()
                    .flat_map(|it| ["lib/node_modules", "bin", "share/man"].map(|part| it.join(part)))
                    .collect()
            }
            "pnpm" => vec![named("PNPM_HOME").unwrap_or_else(|| data.join("pnpm"))],
            "yarn" => vec![in_home(".config/yarn"), in_home(".yarn")],
            "bun" => vec![named_or("BUN_INSTALL", ".bun")],
            "pip" => ["lib", "bin"].map(|part| named_or("PYTHONUSERBASE", ".local").join(part)).into(),
            "pipx" => {
                let older = Some(in_home(".local/pipx")).filter(|folder| folder.is_dir());
                let own = named("PIPX_HOME").or(older).unwrap_or_else(|| data.join("pipx"));
                vec![own, programs, in_home(".local/state/pipx"), data.join("man")]
            }
            "uv-tool" => vec![named("UV_TOOL_DIR").unwrap_or_else(|| data.join("uv/tools")), programs],
            "uv-python" => vec![named("UV_PYTHON_INSTALL_DIR").unwrap_or_else(|| data.join("uv/python")), programs],
            "gem" => {
                let of_ruby = self.prefix_of("ruby").filter(|prefix| prefix.starts_with(&self.host_env.home));
                vec![
                    named("GEM_HOME")
                        .or_else(|| self.versions_of("ruby"))
                        .or(of_ruby)
                        .unwrap_or_else(|| data.join("gem")),
                ]
            }
            "mise" => vec![data.join("mise"), in_home(".local/state/mise"), in_home(".config/mise")],
            _ => Vec::new(),
        }
    }

    fn prefix_in_npmrc(&self) -> Option<PathBuf> {
        let home = &self.host_env.home;
        let text = settings_text(&home.join(".npmrc"))?;
        let mut settings =
            text.trim_start_matches('\u{feff}').split(['\r', '\n']).rev().filter_map(|line| line.split_once('='));
        let value = settings.find(|(name, _)| name.trim() == "prefix")?.1.trim().trim_matches(['"', '\'']);
        (!value.is_empty()).then(|| home.join(value.trim_start_matches("~/").trim_start_matches("${HOME}/")))
    }

    /// Returns the folder of the search path that has `program`.
    fn folder_of(&self, program: &str) -> Option<PathBuf> {
        let mut folders = std::env::split_paths(self.host_env.env.get("PATH")?);
        folders.find(|folder| folder.is_absolute() && folder.join(program).is_file())
    }

    /// Returns the folder above the `bin` in which `program` really is.
    fn prefix_of(&self, program: &str) -> Option<PathBuf> {
        real_path(&self.folder_of(program)?.join(program)).parent()?.parent().map(Path::to_owned)
    }

    /// Returns the folder of a version manager's installations, if `program` is only one of its shims.
    fn versions_of(&self, program: &str) -> Option<PathBuf> {
        let shims = self.folder_of(program).filter(|folder| folder.ends_with("shims"))?;
        ["installs", "versions"].map(|name| shims.with_file_name(name)).into_iter().find(|folder| folder.is_dir())
    }
}
