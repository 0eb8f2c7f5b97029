//! Opens a page for the person.

use std::path::Path;
use std::process::{Command, Stdio};

/// The search path is not used, since a governed command may be able to write to a folder on it.
const OPENER: &str = "/usr/bin/xdg-open";

/// Asks the desktop to open `page`. Returns false if there is no display, or if the opener does not start.
#[expect(clippy::disallowed_methods, reason = "this is the person's own control, and no governed command reaches it")]
pub fn show_in_browser(page: &Path) -> bool {
    let has_screen = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    if !has_screen {
        return false;
    }
    Command::new(OPENER).arg(page).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().is_ok()
}
