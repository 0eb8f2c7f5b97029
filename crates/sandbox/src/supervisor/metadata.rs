//! Mediates changes to modes, owners, times and extended attributes, which Landlock does not cover. They may change
//! only where the contents may.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use libc::c_long;
use rustix::fs::{AtFlags, Gid, Mode, Timespec, Timestamps, UTIME_NOW, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use super::calls::Call;
use super::paths::{path_to, real_path_of};
use super::reporting::Reporter;
use crate::layout::is_under_any;
use crate::{Layout, WriteKind};

const SYS_FCHMODAT2: c_long = 452;
/// This is the kernel's `XATTR_SIZE_MAX`.
const MAX_ATTRIBUTE_LEN: usize = 64 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sets {
    Mode,
    Owner,
    Times,
    Attribute,
    NoAttribute,
}

/// Says how a call names its file. The new value is in the argument that follows the name.
#[derive(Clone, Copy)]
enum Names {
    Descriptor,
    Path { follows: bool },
    FolderAndPath { flags: Option<u8> },
}

/// Describes the arguments of one system call that changes a file's metadata.
pub(super) struct MetadataCall {
    pub number: c_long,
    sets: Sets,
    names: Names,
}

const fn call(number: c_long, sets: Sets, names: Names) -> MetadataCall {
    MetadataCall { number, sets, names }
}

/// The supervisor can carry out these metadata calls for the command.
pub(super) const CHANGES_METADATA: &[MetadataCall] = &[
    call(libc::SYS_fchmod, Sets::Mode, Names::Descriptor),
    call(libc::SYS_fchmodat, Sets::Mode, Names::FolderAndPath { flags: None }),
    call(SYS_FCHMODAT2, Sets::Mode, Names::FolderAndPath { flags: Some(3) }),
    call(libc::SYS_fchown, Sets::Owner, Names::Descriptor),
    call(libc::SYS_fchownat, Sets::Owner, Names::FolderAndPath { flags: Some(4) }),
    call(libc::SYS_utimensat, Sets::Times, Names::FolderAndPath { flags: Some(3) }),
    call(libc::SYS_setxattr, Sets::Attribute, Names::Path { follows: true }),
    call(libc::SYS_lsetxattr, Sets::Attribute, Names::Path { follows: false }),
    call(libc::SYS_fsetxattr, Sets::Attribute, Names::Descriptor),
    call(libc::SYS_removexattr, Sets::NoAttribute, Names::Path { follows: true }),
    call(libc::SYS_lremovexattr, Sets::NoAttribute, Names::Path { follows: false }),
    call(libc::SYS_fremovexattr, Sets::NoAttribute, Names::Descriptor),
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

    /// Returns whether the call changes only times, which no record holds.
    pub(super) fn sets_only_times(&self) -> bool {
        self.sets == Sets::Times
    }

    /// Returns the position of the mode among the arguments, if this call sets a mode.
    pub(super) fn mode_argument(&self) -> Option<u8> {
        if self.sets != Sets::Mode {
            return None;
        }
        Some(self.value_argument())
    }
}

/// Carries out the metadata call `number` for the command, if `layout` lets the file be written.
///
/// With no layout, the mounts alone decide that.
pub(super) fn change(
    call: &Call,
    number: c_long,
    layout: Option<&Layout>,
    reporter: Option<&mut Reporter>,
) -> Result<()> {
    let shape = CHANGES_METADATA.iter().find(|known| known.number == number).ok_or(Errno::NOSYS)?;
    let file = pin_target(call, shape.names)?;
    if let Some(layout) = layout
        && !may_change(&file, layout)?
    {
        return Err(Errno::ACCESS);
    }
    if let Some(reporter) = reporter
        && !shape.sets_only_times()
    {
        reporter.changing_file(WriteKind::Metadata, &file)?;
    }
    let value = call.argument(shape.value_argument());
    match shape.sets {
        Sets::Mode => rustix::fs::chmod(path_to(&file), Mode::from_raw_mode(value as u32)),
        Sets::Owner => {
            let owner = new_id(value).map(Uid::from_raw);
            let group = new_id(call.argument(shape.value_argument() + 1)).map(Gid::from_raw);
            rustix::fs::chownat(&file, "", owner, group, AtFlags::EMPTY_PATH)
        }
        Sets::Times => rustix::fs::utimensat(&file, "", &times_at(call, value)?, AtFlags::EMPTY_PATH),
        Sets::Attribute => set_attribute(call, &file),
        Sets::NoAttribute => rustix::fs::removexattr(path_to(&file), call.path_at(value)?),
    }
}

fn set_attribute(call: &Call, file: &OwnedFd) -> Result<()> {
    let name = call.path_at(call.argument(1))?;
    let length = usize::try_from(call.argument(3)).ok().filter(|length| *length <= MAX_ATTRIBUTE_LEN);
    let value = call.bytes_at(call.argument(2), length.ok_or(Errno::TOOBIG)?)?;
    rustix::fs::setxattr(path_to(file), name, &value, XattrFlags::from_bits_retain(call.argument(4) as u32))
}

/// Pins the file that the call names.
fn pin_target(call: &Call, names: Names) -> Result<OwnedFd> {
    let descriptor = call.argument(0) as i32;
    match names {
        Names::Descriptor => call.pin(descriptor, Path::new(""), true),
        Names::Path { follows } => {
            let path = path_argument(call, 0, false)?;
            call.pin(libc::AT_FDCWD, &path, follows)
        }
        Names::FolderAndPath { flags } => {
            // A null path means the descriptor itself, as in `futimens`.
            if call.argument(1) == 0 {
                return call.pin(descriptor, Path::new(""), true);
            }
            let flags = match flags {
                Some(index) => AtFlags::from_bits_retain(call.argument(index) as u32),
                None => AtFlags::empty(),
            };
            let path = path_argument(call, 1, flags.contains(AtFlags::EMPTY_PATH))?;
            call.pin(descriptor, &path, !flags.contains(AtFlags::SYMLINK_NOFOLLOW))
        }
    }
}

fn path_argument(call: &Call, index: u8, may_be_empty: bool) -> Result<PathBuf> {
    let path = call.path_at(call.argument(index))?;
    if path.as_os_str().is_empty() && !may_be_empty {
        return Err(Errno::NOENT);
    }
    Ok(path)
}

fn may_change(file: &OwnedFd, layout: &Layout) -> Result<bool> {
    let path = real_path_of(file)?;
    if layout.allows_change(&path) || is_under_any(&path, layout.spare_scratch.as_slice()) {
        return Ok(true);
    }
    // A pipe, a socket or a file with no name is nobody else's.
    if path.is_relative() {
        return Ok(true);
    }
    Ok(rustix::fs::fstat(file)?.st_nlink == 0)
}

/// Returns the user or group id in an argument of `chown`, where -1 means no change.
fn new_id(argument: u64) -> Option<u32> {
    let id = argument as u32;
    if id == u32::MAX { None } else { Some(id) }
}

/// Copies the two `timespec` values of `utimensat` from the caller's memory. A null pointer means now.
fn times_at(call: &Call, address: u64) -> Result<Timestamps> {
    let numbers: Vec<i64> = if address == 0 {
        vec![0, UTIME_NOW, 0, UTIME_NOW]
    } else {
        let bytes = call.bytes_at(address, 32)?;
        bytes.as_chunks().0.iter().map(|number| i64::from_ne_bytes(*number)).collect()
    };
    let [accessed, accessed_nanos, modified, modified_nanos] = numbers.try_into().map_err(|_| Errno::FAULT)?;
    Ok(Timestamps {
        last_access: Timespec { tv_sec: accessed, tv_nsec: accessed_nanos },
        last_modification: Timespec { tv_sec: modified, tv_nsec: modified_nanos },
    })
}
