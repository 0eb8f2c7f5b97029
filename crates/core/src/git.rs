//! The names by which git knows repositories and objects.

/// Returns `host/path` for a git remote's address, so that its spellings over ssh and HTTP are equal. A folder on this disk
/// stays as it is.
pub fn repository_of(address: &str) -> String {
    let (authority, path) = match address.split_once("://") {
        Some((_, rest)) => rest.split_once('/').unwrap_or((rest, "")),
        None => match address.split_once(':').filter(|(host, _)| !host.contains('/')) {
            Some(parts) => parts,
            None => return address.to_owned(),
        },
    };
    let host = authority.rsplit('@').next().unwrap_or_default().to_ascii_lowercase();
    let host = [":22", ":80", ":443"].iter().find_map(|usual| host.strip_suffix(usual)).unwrap_or(&host);
    let path = path.trim_matches('/');
    format!("{host}/{}", path.strip_suffix(".git").unwrap_or(path))
}

/// Says whether `text` is a whole object id, by SHA-1 or SHA-256.
pub fn is_object_id(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_the_same_however_its_address_is_spelt() {
        for address in ["git@Code.test:a/b.git", "ssh://git@code.test:22/a/b", "https://user:word@code.test/a/b.git/"] {
            assert_eq!(repository_of(address), "code.test/a/b");
        }
        assert_eq!(repository_of("/srv/a:b.git"), "/srv/a:b.git");
    }
}
