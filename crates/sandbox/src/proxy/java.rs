//! Java reads the authorities that it trusts from a key store, and from no bundle.

use std::path::PathBuf;

use aforge_inspect::{bytes_up_to, real_path};
use tokio_rustls::rustls::pki_types::CertificateDer;

const MAX_STORE_BYTES: u64 = 4 << 20;
/// This is the version field of an X.509 v3 certificate, which follows the headers of two sequences.
const VERSION_3: [u8; 5] = [0xa0, 0x03, 0x02, 0x01, 0x02];
const HEADERS_LEN: usize = 8;

/// Returns the certificates in the JDK's own store, which may be the only one that has a company's authority.
///
/// That store is JKS or PKCS #12, with no encryption, and both keep each certificate whole.
pub(super) fn trusted_already() -> Vec<CertificateDer<'static>> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let program = std::env::split_paths(&search_path).map(|folder| folder.join("java")).find(|java| java.is_file());
    let by_program = || Some(real_path(&program?).parent()?.parent()?.to_owned());
    let jdk = std::env::var_os("JAVA_HOME").map(PathBuf::from).or_else(by_program);
    let store = jdk
        .and_then(|jdk| bytes_up_to(&real_path(&jdk.join("lib/security/cacerts")), MAX_STORE_BYTES))
        .unwrap_or_default();
    let certificate_at = |version: usize| match store.get(version.checked_sub(HEADERS_LEN)?..)? {
        rest @ [0x30, 0x82, high, low, 0x30, 0x82, ..] => {
            Some(rest.get(..usize::from(u16::from_be_bytes([*high, *low])) + 4)?.to_vec().into())
        }
        _ => None,
    };
    memchr::memmem::find_iter(&store, &VERSION_3).filter_map(certificate_at).collect()
}

/// Encodes certificates as trusted entries of a JKS file. Given no password, Java does not look for the closing digest.
pub(super) fn store(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_ENTRY: u32 = 2;
    let with_length = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (number, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_ENTRY.to_be_bytes());
        store.extend(with_length(&number.to_string()));
        // This is the time at which the entry was made.
        store.extend(0_u64.to_be_bytes());
        store.extend(with_length("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend(certificate.as_ref());
    }
    store
}
