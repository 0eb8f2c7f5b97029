//! Gets the embedding model that recall by meaning needs, and has it index the memories.

use std::io::{self, IsTerminal};
use std::path::Path;

use aforge_agent::{EMBEDDER_IN_WORDS, Memory, MemoryOwner, download_embedder, embedder_folder, was_embedder_wanted};
use aforge_engine::{Engine, ProjectContext};
use indicatif::ProgressBar;

use crate::error::CliError;
use crate::terminal::{CAUTION, GOOD, tell, tell_styled};

/// Is in aforge's state once the download has been offered.
const OFFERED_FILE: &str = "embedder-offered";

pub(crate) fn fetch(engine: &Engine) -> Result<(), CliError> {
    tell(GOOD, "fetching", EMBEDDER_IN_WORDS);
    // The caller may be on a runtime's thread, which cannot start another.
    let download = || aforge_tools::run(async { Ok::<_, CliError>(download_embedder(engine).await?) });
    let downloaded = std::thread::scope(|scope| scope.spawn(download).join());
    downloaded.unwrap_or_else(|_| Err(CliError::Other("the download was lost; run `aforge memory index`".to_owned())))
}

/// Offers the download if there are too many memories to give them all to a model.
pub(crate) fn offer_if_needed(engine: &Engine, context: &ProjectContext) -> Result<(), CliError> {
    let are_too_many = Memory::open(engine, context)?.all_facts(&MemoryOwner::of_chat(context, ""))?.is_none();
    if are_too_many || was_embedder_wanted(engine) { offer(engine, context) } else { Ok(()) }
}

/// Asks the person once, and only at a terminal. One who had turned on recall by meaning is not asked again.
pub(crate) fn offer(engine: &Engine, context: &ProjectContext) -> Result<(), CliError> {
    if embedder_folder(engine, context).is_none()
        && (was_embedder_wanted(engine) || is_accepted(engine)?)
        && let Err(error) = fetch(engine)
    {
        tell(CAUTION, "note", &error.to_string());
    }
    Ok(())
}

fn is_accepted(engine: &Engine) -> Result<bool, CliError> {
    let offered = engine.folders.state.join(OFFERED_FILE);
    if offered.exists() || !io::stdin().is_terminal() || !io::stderr().is_terminal() {
        return Ok(false);
    }
    engine.folders.create()?;
    std::fs::write(offered, "")?;
    tell_styled(&format!(
        "Memories are found only by their words. Fetch {EMBEDDER_IN_WORDS} to find them by meaning? [y/N] "
    ));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    let is_yes = ["y", "yes"].contains(&answer.trim().to_lowercase().as_str());
    if !is_yes {
        tell(CAUTION, "note", "you will not be asked again; `aforge memory index` fetches it");
    }
    Ok(is_yes)
}

pub(crate) fn index(memory: &Memory) -> Result<(), CliError> {
    let bar = ProgressBar::no_length();
    let indexed = memory.index(usize::MAX, &|left| {
        let all = bar.length().unwrap_or(left as u64);
        bar.set_length(all);
        bar.set_position(all.saturating_sub(left as u64));
    });
    bar.finish_and_clear();
    Ok(indexed.map(drop)?)
}

/// Indexes while the person types. A recall reports whatever fails here, and does what is left undone.
pub(crate) fn index_in_background(engine: &Engine, folder: &Path) {
    let (engine, folder) = (engine.clone(), folder.to_owned());
    std::thread::spawn(move || Memory::open(&engine, &engine.context(&folder)?)?.index(usize::MAX, &|_| {}));
}
