//! Signs the person in to the cockpit. The proof is being able to write in aforge's state, which no governed command can.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use aforge_core::Digest;
use aforge_engine::EngineError;

use crate::Engine;

const CODE_TTL: Duration = Duration::from_secs(120);

pub struct SignIn {
    /// It works once. The code is in its fragment, which a browser sends to no one.
    pub link: String,
    /// A page that leads there, so that the code need not be on a command line.
    pub page: PathBuf,
}

fn cockpit_folder(engine: &Engine) -> Result<PathBuf, EngineError> {
    let folder = engine.folders.state.join("cockpit-v1");
    engine.folders.create()?;
    std::fs::create_dir_all(&folder).map_err(EngineError::state(&folder)).map(|()| folder)
}

/// Tells `aforge open` of a server, for as long as the file is kept open.
pub(crate) fn offer_cockpit(engine: &Engine, url: &str) -> Result<File, EngineError> {
    let folder = cockpit_folder(engine)?;
    let offer = || {
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.as_file().lock().and_then(|()| file.write_all(url.as_bytes()))?;
        Ok::<_, io::Error>(file.persist(folder.join(format!("{}.server", std::process::id())))?)
    };
    offer().map_err(EngineError::state(&folder))
}

/// The address of a server that is running. What has been left behind is removed on the way.
pub fn running_cockpit(engine: &Engine) -> Result<Option<String>, EngineError> {
    let folder = cockpit_folder(engine)?;
    let mut found = None;
    for path in std::fs::read_dir(&folder).map_err(EngineError::state(&folder))?.flatten().map(|entry| entry.path()) {
        let is_held = File::open(&path).is_ok_and(|file| file.try_lock_shared().is_err());
        if is_held {
            found = found.or(std::fs::read_to_string(&path).ok().filter(|url| !url.is_empty()));
        } else if !is_fresh(&path) {
            // Another process may have been quicker.
            let _ = std::fs::remove_file(path);
        }
    }
    Ok(found)
}

pub fn new_sign_in(engine: &Engine, url: &str) -> Result<SignIn, EngineError> {
    let (folder, mut secret) = (cockpit_folder(engine)?, [0; 32]);
    getrandom::fill(&mut secret).map_err(|error| EngineError::state(&folder)(error.into()))?;
    let code = Digest::of_bytes(&secret);
    let (link, page) = (format!("{url}/cockpit#{code}"), folder.join(page_name(code.as_str())));
    let text = format!("<!doctype html><title>aforge</title><meta http-equiv=\"refresh\" content=\"0; url={link}\">\n");
    std::fs::write(&page, text).map_err(EngineError::state(&page)).map(|()| SignIn { link, page })
}

/// Uses the code up, and says whether it was good.
pub(crate) fn take_sign_in(engine: &Engine, code: &str) -> bool {
    let page = cockpit_folder(engine).map(|folder| folder.join(page_name(code)));
    page.is_ok_and(|page| is_fresh(&page) && std::fs::remove_file(page).is_ok())
}

fn page_name(code: &str) -> String {
    format!("{}.html", Digest::of_bytes(code.as_bytes()))
}

fn is_fresh(path: &std::path::Path) -> bool {
    path.metadata().and_then(|file| file.modified()).is_ok_and(|time| time.elapsed().unwrap_or_default() < CODE_TTL)
}
