//! Hosts as grants and settings name them: `name`, `name:port` or `*.domain`.

use std::net::IpAddr;

/// These take no uploads, so a connection to one need not be looked into.
const DOWNLOAD_HOSTS: &str =
    "index.crates.io static.crates.io static.rust-lang.org files.pythonhosted.org proxy.golang.org
    sum.golang.org nodejs.org repo.maven.apache.org repo1.maven.org plugins.gradle.org plugins-artifacts.gradle.org
    services.gradle.org downloads.gradle.org maven.google.com dl.google.com index.rubygems.org repo.packagist.org repo.hex.pm builds.hex.pm repo.anaconda.com
    conda.anaconda.org repo.yarnpkg.com codeload.github.com raw.githubusercontent.com objects.githubusercontent.com
    release-assets.githubusercontent.com";
/// Anyone with an account can upload to these, so only requests that read are passed on.
const TWO_WAY_HOSTS: &str = "crates.io registry.npmjs.org registry.yarnpkg.com jsr.io npm.jsr.io deno.land pypi.org
    rubygems.org packagist.org api.nuget.org pub.dev github.com api.github.com gitlab.com bitbucket.org codeberg.org
    huggingface.co";

/// A package registry or a code host, which any command may read from.
pub fn is_public_source(host: &str) -> bool {
    takes_no_uploads(host) || is_among(TWO_WAY_HOSTS, host)
}

pub fn takes_no_uploads(host: &str) -> bool {
    is_among(DOWNLOAD_HOSTS, host)
}

fn is_among(list: &str, host: &str) -> bool {
    let (name, port) = split_port(host);
    matches!(port, None | Some(80 | 443)) && list.split_ascii_whitespace().any(|listed| listed == name)
}

/// The name comes back without the brackets of an IPv6 address.
pub fn split_port(host: &str) -> (&str, Option<u16>) {
    let split = host.rsplit_once(':').filter(|(name, _)| name.ends_with(']') || !name.contains(':'));
    let (name, port) = split.and_then(|(name, port)| Some((name, Some(port.parse().ok()?)))).unwrap_or((host, None));
    (name.trim_matches(['[', ']']), port)
}

pub fn is_loopback(host: &str) -> bool {
    let (name, _) = split_port(host);
    name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback() || address.is_unspecified())
}

/// A pattern without a port stands for all ports, and every name of this machine for the others.
pub fn host_matches(pattern: &str, host: &str) -> bool {
    let ((wanted, wanted_port), (name, port)) = (split_port(pattern), split_port(host));
    let is_same = wildcard(wanted, name) || (is_loopback(pattern) && is_loopback(host));
    !host.contains('…') && is_same && (wanted_port.is_none() || wanted_port == port)
}

/// `*` matches any text.
pub fn wildcard(pattern: &str, text: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(rest) = text.strip_prefix(pieces.next().unwrap_or_default()) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1)).is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_only_its_own_hosts_and_ports() {
        for (pattern, host, matches) in [
            ("a.test", "a.test:8080", true),
            ("a.test:443", "a.test:8080", false),
            ("a.test:443", "a.test", false),
            ("*.a.test", "x.y.a.test:443", true),
            ("*.a.test", "x.a.test.evil.test", false),
            ("*.a.test", "….a.test", false),
            ("localhost:5432", "127.0.0.1:5432", true),
            ("127.0.0.1", "[::1]:80", true),
            ("localhost", "localhost.evil.test", false),
            ("fd00::1", "[fd00::1]:443", true),
        ] {
            assert_eq!(host_matches(pattern, host), matches, "{pattern} {host}");
        }
        assert!(is_public_source("pypi.org:443") && !is_public_source("pypi.org:22") && !takes_no_uploads("pypi.org"));
    }
}
