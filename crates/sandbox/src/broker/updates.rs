//! Reads the updates with which a push begins, in git's pkt-line format.

use std::io::{self, Read};

use aforge_core::is_object_id;
use serde::{Deserialize, Serialize};

const MAX_UPDATES_LEN: usize = 16 << 20;

/// One ref that a push asks a remote to set. An id of zeros stands for a ref that is not there.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RefUpdate {
    pub old: String,
    pub new: String,
    pub name: String,
}

/// Reads one packet, and adds its bytes to `raw`. Returns its contents, or `None` for the packet that ends a list.
pub(super) fn read_packet(source: &mut impl Read, raw: &mut Vec<u8>) -> io::Result<Option<Vec<u8>>> {
    let mut header = [0; 4];
    source.read_exact(&mut header)?;
    raw.extend(header);
    let mut length = [0; 2];
    hex::decode_to_slice(header, &mut length).map_err(|_| unreadable())?;
    let length = usize::from(u16::from_be_bytes(length));
    if length == 0 {
        return Ok(None);
    }
    let mut contents = vec![0; length.checked_sub(header.len()).ok_or_else(unreadable)?];
    source.read_exact(&mut contents)?;
    raw.extend(&contents);
    Ok(Some(contents))
}

/// Reads a push's updates, and no byte more. What is read is added to `raw`.
///
/// Any line that is not understood is an error, since the remote might make an update of it.
pub fn read_updates(source: &mut impl Read, raw: &mut Vec<u8>) -> io::Result<Vec<RefUpdate>> {
    let mut updates = Vec::new();
    while let Some(packet) = read_packet(source, raw)? {
        if raw.len() > MAX_UPDATES_LEN {
            return Err(io::Error::other("its list of refs is over the limit of 16 MiB"));
        }
        let line = String::from_utf8_lossy(packet.split(|byte| *byte == 0).next().unwrap_or_default());
        match line.trim_end_matches('\n').split(' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_object_id(id) => {}
            [old, new, name] if is_object_id(old) && is_object_id(new) && name.starts_with("refs/") => {
                updates.push(RefUpdate { old: old.to_owned(), new: new.to_owned(), name: name.to_owned() });
            }
            _ => return Err(unreadable()),
        }
    }
    Ok(updates)
}

fn unreadable() -> io::Error {
    io::Error::other("its list of refs cannot be read; a signed push is not supported")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packets(lines: &[&str]) -> String {
        lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect::<String>() + "0000"
    }

    #[test]
    fn updates_are_read_up_to_the_pack_and_anything_else_is_an_error() {
        let (old, new) = ("0".repeat(40), "a".repeat(40));
        let list = packets(&[&format!("shallow {new}\n"), &format!("{old} {new} refs/heads/main\0 report-status")]);
        let (push, mut raw) = (format!("{list}PACK"), Vec::new());
        let updates = read_updates(&mut push.as_bytes(), &mut raw).unwrap();
        assert_eq!(updates, [RefUpdate { old: old.clone(), new: new.clone(), name: "refs/heads/main".to_owned() }]);
        assert_eq!(raw, list.as_bytes());

        let two_in_one = format!("{old} {new} refs/heads/a\n{new} {old} refs/heads/b");
        for odd in [packets(&["push-cert\0"]), packets(&[&two_in_one]), "0001".into(), "+004".into(), "00ff".into()] {
            assert!(read_updates(&mut odd.as_bytes(), &mut Vec::new()).is_err(), "{odd}");
        }
    }
}
