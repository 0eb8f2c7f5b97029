//! The stop switch. It is a file, so that it works even when the vault does not.

use std::io;
use std::path::PathBuf;

#[derive(Clone)]
pub struct Halt {
    flag: PathBuf,
}

impl Halt {
    pub fn new(flag: PathBuf) -> Self {
        Self { flag }
    }

    pub fn is_on(&self) -> bool {
        self.flag.symlink_metadata().is_ok()
    }

    pub fn switch_on(&self) -> io::Result<()> {
        std::fs::File::create(&self.flag)?.sync_all()
    }

    pub fn switch_off(&self) -> io::Result<()> {
        if self.is_on() { std::fs::remove_file(&self.flag) } else { Ok(()) }
    }
}
