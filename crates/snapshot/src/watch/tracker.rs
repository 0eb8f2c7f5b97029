//! Turns inotify's events into the paths that may have changed.
//!
//! Each file has a watch of its own, since a write through a hard link elsewhere reaches no watch on this folder.
//! Whatever cannot be watched, and whatever is open and so may be mapped, is always reported.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aforge_inspect::Project;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::{Look, Mark, WatcherReply, limits};
use crate::scan::{DEEPEST_FOLDER, SMALL_FOLDER_ENTRIES};

/// Past this many changed paths a scan is as quick, and the list would only grow.
const MAX_CHANGES: usize = 200_000;
const OF_A_FILE: WatchFlags =
    WatchFlags::MODIFY.union(WatchFlags::ATTRIB).union(WatchFlags::CLOSE_WRITE).union(WatchFlags::DONT_FOLLOW);
const OF_A_FOLDER: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::OPEN)
    .union(WatchFlags::CLOSE)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::DONT_FOLLOW);

/// As bytes, which compare quickly, and put what is in a folder together.
type Name = Rc<[u8]>;

pub(super) struct Tracker {
    inotify: OwnedFd,
    roots: Vec<PathBuf>,
    allowance: usize,
    now: Mark,
    /// It knows nothing of the time before this tick.
    knows_from: u64,
    watch_of: BTreeMap<Name, i32>,
    /// Hard links share a watch.
    names_of: HashMap<i32, Vec<Name>>,
    unwatched: BTreeSet<Name>,
    /// The folders that are named like build output, each with how many entries it has had since it was last counted.
    builds: BTreeMap<Name, usize>,
    open: BTreeMap<Name, u32>,
    mapped: Vec<Name>,
    may_have_missed_an_open: bool,
    changed: HashMap<Name, (u64, Look)>,
}

fn path(name: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(name))
}

fn joined(folder: &[u8], name: &[u8]) -> Name {
    [folder, b"/", name].concat().into()
}

/// The names of all that is beneath a folder lie in this range.
fn beneath(folder: &[u8]) -> std::ops::Range<Name> {
    joined(folder, b"")..[folder, b"0"].concat().into()
}

impl AsFd for Tracker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl Tracker {
    pub(super) fn new(project: &Project, allowance: usize) -> io::Result<Self> {
        Self::over(project.folders().into_iter().map(Path::to_owned).collect(), allowance)
    }

    fn over(roots: Vec<PathBuf>, allowance: usize) -> io::Result<Self> {
        if !roots.iter().all(|root| limits::is_local(root)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let (watch_of, names_of, unwatched, builds, open, mapped, changed) = Default::default();
        let watcher =
            u64::from_str_radix(&aforge_vault::new_id().map_err(io::Error::other)?, 16).map_err(io::Error::other)?;
        let mut tracker = Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            roots: roots.clone(),
            allowance,
            now: Mark { watcher, tick: 1 },
            knows_from: 1,
            may_have_missed_an_open: true,
            watch_of,
            names_of,
            unwatched,
            builds,
            open,
            mapped,
            changed,
        };
        for root in roots {
            tracker.watch(root.as_os_str().as_bytes().into(), true, root.symlink_metadata()?.dev());
        }
        tracker.look_for_mappings();
        if tracker.has_lost_a_root() { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(tracker) }
    }

    pub(super) fn watches(&self) -> usize {
        self.names_of.len()
    }

    /// A root that is deleted and made again can get its old inode, and no watch above it sees that.
    pub(super) fn has_lost_a_root(&self) -> bool {
        self.roots.iter().any(|root| !self.watch_of.contains_key(root.as_os_str().as_bytes()))
    }

    pub(super) fn changes_since(&mut self, since: Mark) -> io::Result<WatcherReply> {
        self.take_events()?;
        let (mark, is_known) =
            (self.now, since.watcher == self.now.watcher && since.tick >= self.knows_from && !self.has_lost_a_root());
        self.now.tick += 1;
        if !is_known {
            return Ok((mark, None));
        }
        // The store has all that came before its mark.
        self.knows_from = since.tick;
        self.changed.retain(|_, (tick, _)| *tick > since.tick);
        let is_rule = |name: &Name| name.ends_with(b"/.gitignore") || name.ends_with(b"/index");
        let have_rules_changed = self.changed.keys().any(is_rule);
        let unwatched =
            self.unwatched.iter().map(|name| (name, if have_rules_changed { Look::Whole } else { Look::Unwatched }));
        let entries = self.open.keys().chain(&self.mapped).chain(self.builds.keys().filter(|_| have_rules_changed));
        let all = self
            .changed
            .iter()
            .map(|(name, (_, look))| (name, *look))
            .chain(unwatched)
            .chain(entries.map(|it| (it, Look::Itself)));
        Ok((mark, Some(all.map(|(name, look)| (name.to_vec(), look)).collect())))
    }

    /// A file can be opened before its folder is watched.
    pub(super) fn look_for_mappings(&mut self) {
        if std::mem::take(&mut self.may_have_missed_an_open) {
            let files =
                limits::mapped_files().into_iter().filter(|file| self.roots.iter().any(|root| file.starts_with(root)));
            let mapped = files.map(|file| file.as_os_str().as_bytes().into()).collect();
            std::mem::replace(&mut self.mapped, mapped).into_iter().for_each(|name| self.note(name, Look::Itself));
        }
    }

    pub(super) fn take_events(&mut self) -> io::Result<()> {
        let (mut buffer, mut events) = ([MaybeUninit::uninit(); 64 << 10], Vec::new());
        // All that was queued at the start is taken, though a busy project never falls quiet.
        let (mut reader, mut bytes_left) =
            (inotify::Reader::new(&self.inotify, &mut buffer), rustix::io::ioctl_fionread(&self.inotify)?);
        while bytes_left > 0 || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event?,
            };
            bytes_left = bytes_left.saturating_sub(size_of::<libc::inotify_event>() as u64);
            events.push((event.wd(), event.events(), event.file_name().map(|name| name.to_bytes().to_vec())));
        }
        if events.iter().any(|(_, kinds, _)| kinds.contains(ReadFlags::QUEUE_OVERFLOW)) {
            // The old watches go first, or the two sets together could pass the user's limit.
            self.inotify = inotify::init(CreateFlags::CLOEXEC)?;
            return Self::over(self.roots.clone(), self.allowance).map(|fresh| *self = fresh);
        }
        events.into_iter().for_each(|(watch, kinds, entry)| self.take(watch, kinds, entry.as_deref()));
        if self.changed.len() > MAX_CHANGES {
            (self.changed, self.knows_from) = (HashMap::new(), self.now.tick);
        }
        Ok(())
    }

    fn take(&mut self, watch: i32, kinds: ReadFlags, entry: Option<&[u8]>) {
        let is_folder = kinds.contains(ReadFlags::ISDIR);
        if is_folder && kinds.intersects(ReadFlags::OPEN | ReadFlags::CLOSE_NOWRITE) {
            return;
        }
        for watched in self.names_of.get(&watch).cloned().unwrap_or_default() {
            let name = entry.map_or(watched.clone(), |entry| joined(&watched, entry));
            if kinds.contains(ReadFlags::OPEN) {
                *self.open.entry(name).or_default() += 1;
                continue;
            }
            if entry.is_some() && kinds.intersects(ReadFlags::CLOSE_WRITE | ReadFlags::CLOSE_NOWRITE) {
                let left = self.open.remove(&name).and_then(|count| count.checked_sub(1)).filter(|left| *left > 0);
                self.open.extend(left.map(|left| (name.clone(), left)));
            }
            let is_arrival = kinds.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO | ReadFlags::IGNORED);
            if is_arrival || kinds.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
                self.may_have_missed_an_open |= (is_folder && is_arrival) || self.open.contains_key(&name);
                self.forget(&name);
                if is_arrival {
                    self.watch_new(name.clone());
                }
                self.note(name, Look::Whole);
            } else if !kinds.contains(ReadFlags::CLOSE_NOWRITE) {
                self.note(name, Look::Itself);
            }
        }
    }

    fn note(&mut self, name: Name, look: Look) {
        let known = self.changed.entry(name).or_default();
        *known = (self.now.tick, known.1.max(look));
    }

    fn watch_new(&mut self, name: Name) {
        let device = path(&name).parent().and_then(|folder| folder.symlink_metadata().ok()).map(|folder| folder.dev());
        match (path(&name).symlink_metadata(), device) {
            (Ok(entry), Some(device)) => self.watch(name, entry.is_dir(), device),
            (Err(error), _) if error.kind() == io::ErrorKind::NotFound => {}
            _ => _ = self.unwatched.insert(name),
        }
    }

    /// A folder is watched before it is listed, so that nothing falls between.
    fn watch(&mut self, name: Name, is_folder: bool, device: u64) {
        let mut waiting = vec![(name, is_folder, 0)];
        while let Some((name, is_folder, depth)) = waiting.pop() {
            if !self.has_room_for(&name) {
                continue;
            }
            let is_apart = is_folder
                && (depth > DEEPEST_FOLDER || !path(&name).symlink_metadata().is_ok_and(|it| it.dev() == device));
            let watch = match is_apart || self.watches() >= self.allowance {
                true => Err(Errno::NOSPC),
                false => inotify::add_watch(
                    &self.inotify,
                    path(&name),
                    (if is_folder { OF_A_FOLDER } else { OF_A_FILE }) | WatchFlags::MASK_ADD,
                ),
            };
            let entries = watch.map_err(io::Error::from).and_then(|watch| {
                self.names_of.entry(watch).or_default().push(name.clone());
                self.watch_of.insert(name.clone(), watch);
                let entries = is_folder.then(|| path(&name).read_dir()).transpose()?.into_iter().flatten();
                entries
                    .map(|entry| {
                        entry.and_then(|it| {
                            Ok((joined(&name, it.file_name().as_bytes()), it.file_type()?.is_dir(), depth + 1))
                        })
                    })
                    .collect()
            });
            match entries {
                Ok::<Vec<_>, _>(entries) => waiting.extend(entries),
                Err(_) => _ = self.unwatched.insert(name.clone()),
            }
            if is_folder && Project::is_named_like_build_output(path(&name)) {
                self.builds.insert(name, 0);
            }
        }
    }

    /// Build output that outgrows the snapshot loses its watches.
    fn has_room_for(&mut self, name: &Name) -> bool {
        let ends = name.iter().enumerate().filter(|(_, byte)| **byte == b'/');
        for folder in ends.filter_map(|(end, _)| name.get(..end)) {
            if self.unwatched.contains(folder) {
                return false;
            }
            let Some(count) = self.builds.get_mut(folder) else { continue };
            *count += 1;
            if *count > 2 * SMALL_FOLDER_ENTRIES {
                *count = 0;
                let is_large = self.watch_of.range(beneath(folder)).nth(SMALL_FOLDER_ENTRIES).is_some();
                if is_large && self.roots.first().is_some_and(|root| Project::at(root).is_regenerable(path(folder))) {
                    self.forget(folder);
                    self.unwatched.insert(folder.into());
                    self.note(folder.into(), Look::Whole);
                    return false;
                }
            }
        }
        true
    }

    /// Of a name and all beneath it.
    fn forget(&mut self, name: &[u8]) {
        let own = self.watch_of.remove_entry(name);
        for (name, watch) in self.watch_of.extract_if(beneath(name), |_, _| true).chain(own) {
            let names = self.names_of.entry(watch).or_default();
            names.retain(|other| *other != name);
            if names.is_empty() {
                self.names_of.remove(&watch);
                // It may have gone with its file.
                let _ = inotify::remove_watch(&self.inotify, watch);
            }
        }
        self.unwatched.remove(name);
        self.builds.remove(name);
        self.open.remove(name);
        self.unwatched.extract_if(beneath(name), |_| true).for_each(drop);
        self.builds.extract_if(beneath(name), |_, _| true).for_each(drop);
        self.open.extract_if(beneath(name), |_, _| true).for_each(drop);
    }
}
