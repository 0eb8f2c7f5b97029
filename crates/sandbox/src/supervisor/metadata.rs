//! Modes, owners and times, which Landlock does not cover. They may change only where the contents may.

use std::path::PathBuf;

use libc::c_long;
use rustix::fs::{AtFlags, Gid, Mode, Timespec, Timestamps, UTIME_NOW, Uid};
use rustix::io::{Errno, Result};

use super::calls::{Call, path_to, real_path_of};
use crate::Layout;

const SYS_FCHMODAT2: c_long = 452;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sets {
    Mode,
    Owner,
    Times,
}

/// How a call names its file. The new value is the argument after those.
#[derive(Clone, Copy)]
enum Names {
    Descriptor,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "newer architectures have only the `at` calls"))]
    Path {
        follows: bool,
    },
    FolderAndPath {
        flags: Option<u8>,
    },
}

pub(super) struct MetadataCall {
    pub number: c_long,
    sets: Sets,
    names: Names,
}

const fn call(number: c_long, sets: Sets, names: Names) -> MetadataCall {
    MetadataCall { number, sets, names }
}

pub(super) const CHANGES_METADATA: &[MetadataCall] = &[
    call(libc::SYS_fchmod, Sets::Mode, Names::Descriptor),
    call(libc::SYS_fchmodat, Sets::Mode, Names::FolderAndPath { flags: None }),
    call(SYS_FCHMODAT2, Sets::Mode, Names::FolderAndPath { flags: Some(3) }),
    call(libc::SYS_fchown, Sets::Owner, Names::Descriptor),
    call(libc::SYS_fchownat, Sets::Owner, Names::FolderAndPath { flags: Some(4) }),
    call(libc::SYS_utimensat, Sets::Times, Names::FolderAndPath { flags: Some(3) }),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_chmod, Sets::Mode, Names::Path { follows: true }),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_chown, Sets::Owner, Names::Path { follows: true }),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_lchown, Sets::Owner, Names::Path { follows: false }),
];

impl MetadataCall {
    fn value_argument(&self) -> u8 {
        if matches!(self.names, Names::FolderAndPath { .. }) { 2 } else { 1 }
    }

    pub(super) fn mode_argument(&self) -> Option<u8> {
        (self.sets == Sets::Mode).then(|| self.value_argument())
    }
}

pub(super) fn change(call: &Call, number: c_long, layout: &Layout) -> Result<()> {
    let shape = CHANGES_METADATA.iter().find(|known| known.number == number).ok_or(Errno::NOSYS)?;
    let first = call.argument(0);
    let named = |address: u64, may_be_empty: bool| {
        call.path_at(address)
            .and_then(|path| (may_be_empty || path != PathBuf::new()).then_some(path).ok_or(Errno::NOENT))
    };
    let file = match shape.names {
        Names::Path { follows } => call.pin(libc::AT_FDCWD, &named(first, false)?, follows)?,
        Names::FolderAndPath { flags } if call.argument(1) != 0 => {
            let flags = AtFlags::from_bits_retain(flags.map_or(0, |index| call.argument(index) as u32));
            call.pin(
                first as i32,
                &named(call.argument(1), flags.contains(AtFlags::EMPTY_PATH))?,
                !flags.contains(AtFlags::SYMLINK_NOFOLLOW),
            )?
        }
        _ => call.pin(first as i32, &PathBuf::new(), true)?,
    };
    let path = real_path_of(&file)?;
    // A pipe, a socket or a file with no name is nobody else's.
    if !(layout.allows_change(&path) || path.is_relative() || rustix::fs::fstat(&file)?.st_nlink == 0) {
        return Err(Errno::ACCESS);
    }
    let (value, next) = (call.argument(shape.value_argument()), call.argument(shape.value_argument() + 1));
    let given = |id: u64| Some(id as u32).filter(|id| *id != u32::MAX);
    match shape.sets {
        Sets::Mode => rustix::fs::chmod(path_to(&file), Mode::from_raw_mode(value as u32)),
        Sets::Owner => rustix::fs::chownat(
            &file,
            "",
            given(value).map(Uid::from_raw),
            given(next).map(Gid::from_raw),
            AtFlags::EMPTY_PATH,
        ),
        Sets::Times => rustix::fs::utimensat(&file, "", &times_at(call, value)?, AtFlags::EMPTY_PATH),
    }
}

fn times_at(call: &Call, address: u64) -> Result<Timestamps> {
    let numbers: Vec<i64> = match address {
        0 => vec![0, UTIME_NOW, 0, UTIME_NOW],
        _ => call.bytes_at(address, 32)?.as_chunks().0.iter().map(|bytes| i64::from_ne_bytes(*bytes)).collect(),
    };
    let [accessed, accessed_nanos, modified, modified_nanos] = numbers.try_into().map_err(|_| Errno::FAULT)?;
    Ok(Timestamps {
        last_access: Timespec { tv_sec: accessed, tv_nsec: accessed_nanos },
        last_modification: Timespec { tv_sec: modified, tv_nsec: modified_nanos },
    })
}
