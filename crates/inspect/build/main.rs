//! Prepares the crate's data, so that a run need not parse or compile what it does not use.

mod cues;
#[path = "../src/injection/signs.rs"]
mod signs;
mod tools;
mod vocabulary;

use std::error::Error;
use std::path::PathBuf;

#[expect(clippy::print_stdout, reason = "this is how a build script speaks to Cargo")]
fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=tools");
    println!("cargo::rerun-if-changed=vocabulary.toml");
    let folder = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(folder.join("tools.rs"), tools::index()?)?;
    std::fs::write(folder.join("vocabulary.rs"), vocabulary::tables()?)?;
    Ok(std::fs::write(folder.join("patterns.rs"), cues::patterns()?)?)
}
