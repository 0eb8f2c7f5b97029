//! Opens a page for the person.

use std::path::Path;
use std::process::{Command, Stdio};

/// The search path is not used, since a governed command may be able to write to a folder on it.
const OPENER: &str = "/usr/bin/xdg-open";

/// Says whether a browser could be asked.
#[expect(clippy::disallowed_methods, reason = "this is the person's own control, and no governed command reaches it")]
pub fn show_in_browser(page: &Path) -> bool {
    let has_screen = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    let mut opener = Command::new(OPENER);
    has_screen && opener.arg(page).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().is_ok()
}
