//! Carries out the calls that create, remove or rename a path, each after the journal has heard of it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::c_long;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::calls::{Call, Reply};
use super::opening::{OpenArguments, open};
use super::paths::{Location, path_to, plainly_exists};
use super::reporting::Reporter;
use crate::WriteKind;

/// These calls always write a path. The calls that open one do so only with some flags, which the filter looks at.
pub(super) const WRITES_PATHS: &[c_long] = &[
    libc::SYS_truncate,
    libc::SYS_unlinkat,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    libc::SYS_renameat2,
    libc::SYS_bind,
    #[cfg(not(any(target_arch = "riscv64", target_arch = "loongarch64")))]
    SYS_RENAMEAT,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_creat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_unlink,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rmdir,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mkdir,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mknod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_symlink,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_link,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
];
/// The `libc` crate has no name for this call on every target that has it.
const SYS_RENAMEAT: c_long = if cfg!(target_arch = "x86_64") { 264 } else { 38 };
/// This is the size of `sockaddr_un`.
const MAX_SOCKET_ADDRESS_LEN: usize = 110;

/// A path as a call gives it: a descriptor to start from, and the address of the text.
#[derive(Clone, Copy)]
pub(super) struct PathArgument {
    pub folder: i32,
    pub address: u64,
}

/// A call that writes a path, whichever of its forms the command used.
pub(super) enum PathCall {
    Open(OpenArguments),
    Truncate { path: PathArgument, length: u64 },
    Remove { path: PathArgument, flags: AtFlags },
    MakeFolder { path: PathArgument, mode: u32 },
    MakeNode { path: PathArgument, mode: u32, device: u64 },
    Symlink { target: u64, path: PathArgument },
    Link { from: PathArgument, to: PathArgument, flags: AtFlags },
    Rename { from: PathArgument, to: PathArgument, flags: RenameFlags },
    Bind { address: u64, length: usize },
}

impl PathCall {
    /// Reads the arguments of system call `number`. Returns `None` if it is not one that writes a path.
    pub(super) fn of(call: &Call, number: c_long) -> Option<Self> {
        let plain = |index: u8| PathArgument { folder: libc::AT_FDCWD, address: call.argument(index) };
        let at = |index: u8| PathArgument { folder: call.argument(index) as i32, address: call.argument(index + 1) };
        let word = |index: u8| call.argument(index) as u32;
        let opening =
            |path, flags, mode| Self::Open(OpenArguments { path, flags: OFlags::from_bits_retain(flags), mode });
        Some(match number {
            libc::SYS_openat => opening(at(0), word(2), word(3)),
            libc::SYS_truncate => Self::Truncate { path: plain(0), length: call.argument(1) },
            libc::SYS_unlinkat => Self::Remove { path: at(0), flags: AtFlags::from_bits_retain(word(2)) },
            libc::SYS_mkdirat => Self::MakeFolder { path: at(0), mode: word(2) },
            libc::SYS_mknodat => Self::MakeNode { path: at(0), mode: word(2), device: call.argument(3) },
            libc::SYS_symlinkat => Self::Symlink { target: call.argument(0), path: at(1) },
            libc::SYS_linkat => Self::Link { from: at(0), to: at(2), flags: AtFlags::from_bits_retain(word(4)) },
            libc::SYS_renameat2 => {
                Self::Rename { from: at(0), to: at(2), flags: RenameFlags::from_bits_retain(word(4)) }
            }
            SYS_RENAMEAT => Self::Rename { from: at(0), to: at(2), flags: RenameFlags::empty() },
            libc::SYS_bind => Self::Bind { address: call.argument(1), length: word(2) as usize },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open => opening(plain(0), word(1), word(2)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_creat => opening(plain(0), (OFlags::CREATE | OFlags::WRONLY | OFlags::TRUNC).bits(), word(1)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_unlink => Self::Remove { path: plain(0), flags: AtFlags::empty() },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_rmdir => Self::Remove { path: plain(0), flags: AtFlags::REMOVEDIR },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_mkdir => Self::MakeFolder { path: plain(0), mode: word(1) },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_mknod => Self::MakeNode { path: plain(0), mode: word(1), device: call.argument(2) },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_symlink => Self::Symlink { target: call.argument(0), path: plain(1) },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_link => Self::Link { from: plain(0), to: plain(1), flags: AtFlags::empty() },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_rename => Self::Rename { from: plain(0), to: plain(1), flags: RenameFlags::empty() },
            _ => return None,
        })
    }

    /// Reports the write, and then makes it.
    pub(super) fn carry_out(self, call: &Call, reporter: &mut Reporter) -> Result<Reply> {
        match self {
            Self::Open(arguments) => return open(call, arguments, reporter),
            Self::Truncate { path, length } => truncate(call, path, length, reporter)?,
            Self::Remove { path, flags } => return remove(call, &path.locate(call)?, flags, reporter),
            Self::MakeFolder { path, mode } => {
                let text = call.path_at(path.address)?;
                // Installers make each folder above a file again for every file, so most of these calls end here.
                if !reporter.has_unclaimed_folders() && plainly_exists(&text) {
                    return Err(Errno::EXIST);
                }
                let location = call.locate(path.folder, &text)?;
                if reporter.claims_folder(&location) {
                    return Ok(Reply::Done);
                }
                let created = create(call, &location, reporter, |location| {
                    call.adopt_umask()?;
                    rustix::fs::mkdirat(&location.folder, &location.name, Mode::from_raw_mode(mode))
                });
                return created.inspect_err(|_| reporter.note_folder(&location));
            }
            Self::MakeNode { path, mode, device } => {
                // To the kernel, no type means a regular file.
                let file_type =
                    if mode & libc::S_IFMT == 0 { FileType::RegularFile } else { FileType::from_raw_mode(mode) };
                return create(call, &path.locate(call)?, reporter, |location| {
                    call.adopt_umask()?;
                    rustix::fs::mknodat(&location.folder, &location.name, file_type, Mode::from_raw_mode(mode), device)
                });
            }
            Self::Symlink { target, path } => {
                let target = call.path_at(target)?;
                return create(call, &path.locate(call)?, reporter, |location| {
                    rustix::fs::symlinkat(&target, &location.folder, &location.name)
                });
            }
            Self::Link { from, to, flags } => return link(call, from, &to.locate(call)?, flags, reporter),
            Self::Rename { from, to, flags } => {
                return rename(call, &from.locate(call)?, &to.locate(call)?, flags, reporter);
            }
            Self::Bind { address, length } => return bind(call, address, length, reporter),
        }
        Ok(if call.is_left_to_kernel { Reply::Continue } else { Reply::Done })
    }
}

impl PathArgument {
    /// Copies the path from the caller's memory, and finds its folder.
    pub(super) fn locate(self, call: &Call) -> Result<Location> {
        call.locate(self.folder, &call.path_at(self.address)?)
    }
}

fn create(
    call: &Call,
    location: &Location,
    reporter: &mut Reporter,
    make: impl FnOnce(&Location) -> Result<()>,
) -> Result<Reply> {
    if location.is_special() || location.status()?.is_some() {
        return Err(Errno::EXIST);
    }
    reporter.creating(location, || call.make(|| make(location)))
}

fn truncate(call: &Call, path: PathArgument, length: u64, reporter: &mut Reporter) -> Result<()> {
    let file = call.follow(path.locate(call)?)?.pin()?;
    match FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode) {
        FileType::RegularFile => {}
        FileType::Directory => return Err(Errno::ISDIR),
        _ => return Err(Errno::INVAL),
    }
    reporter.changing_file(WriteKind::Contents, &file)?;
    if call.is_left_to_kernel {
        return Ok(());
    }
    let writable = rustix::fs::open(path_to(&file), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::fs::ftruncate(writable, length)
}

fn remove(call: &Call, location: &Location, flags: AtFlags, reporter: &mut Reporter) -> Result<Reply> {
    if !location.is_special()
        && let Some(status) = location.status()?
    {
        reporter.changing(WriteKind::Remove, location, &status)?;
    }
    call.make(|| rustix::fs::unlinkat(&location.folder, &location.name, flags))
}

fn link(call: &Call, from: PathArgument, to: &Location, flags: AtFlags, reporter: &mut Reporter) -> Result<Reply> {
    if !(AtFlags::SYMLINK_FOLLOW | AtFlags::EMPTY_PATH).contains(flags) {
        return Err(Errno::INVAL);
    }
    let path = call.path_at(from.address)?;
    if path.as_os_str().is_empty() && !flags.contains(AtFlags::EMPTY_PATH) {
        return Err(Errno::NOENT);
    }
    let file = call.pin(from.folder, &path, flags.contains(AtFlags::SYMLINK_FOLLOW))?;
    if to.status()?.is_none() {
        reporter.linking(&file, to)?;
    }
    create(call, to, reporter, |to| {
        rustix::fs::linkat(CWD, path_to(&file), &to.folder, &to.name, AtFlags::SYMLINK_FOLLOW)
    })
}

fn rename(call: &Call, from: &Location, to: &Location, flags: RenameFlags, reporter: &mut Reporter) -> Result<Reply> {
    let is_taken = flags.contains(RenameFlags::NOREPLACE) && to.status()?.is_some();
    // `mv` tries a rename between two mounts before it copies, and a whole tree would be looked at for nothing.
    if !from.is_special() && !to.is_special() && !is_taken && mount_of(from)? == mount_of(to)? {
        reporter.renaming(from, to, flags.contains(RenameFlags::EXCHANGE))?;
    }
    call.make(|| rustix::fs::renameat_with(&from.folder, &from.name, &to.folder, &to.name, flags))
}

fn mount_of(location: &Location) -> Result<u64> {
    Ok(rustix::fs::statx(&location.folder, "", AtFlags::EMPTY_PATH, rustix::fs::StatxFlags::MNT_ID)?.stx_mnt_id)
}

/// Announces the file of a Unix socket. The kernel makes the call, which can neither destroy nor plant anything.
fn bind(call: &Call, address: u64, length: usize, reporter: &mut Reporter) -> Result<Reply> {
    let bytes = call.bytes_at(address, length.min(MAX_SOCKET_ADDRESS_LEN)).unwrap_or_default();
    let sun_path = bytes.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes()).unwrap_or_default();
    let path = Path::new(OsStr::from_bytes(sun_path.split(|byte| *byte == 0).next().unwrap_or_default()));
    if let Ok(location) = call.locate(libc::AT_FDCWD, path)
        && matches!(location.status(), Ok(None))
    {
        reporter.creating(&location, || Ok(()))?;
    }
    Ok(Reply::Continue)
}
