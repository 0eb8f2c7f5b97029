//! The certificate authorities that every one of aforge's own clients trusts.

use std::sync::LazyLock;

use tokio_rustls::rustls::pki_types::CertificateDer;

/// Returns the system's authorities, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name. A machine that has none, as
/// a bare container does, gets Mozilla's. The first call reads them, which takes some milliseconds.
pub fn trusted_authorities() -> &'static [CertificateDer<'static>] {
    static AUTHORITIES: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(|| {
        let found = rustls_native_certs::load_native_certs();
        for error in &found.errors {
            tracing::warn!(%error, "some certificate authorities cannot be read");
        }
        let are_named = ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| std::env::var_os(name).is_some());
        if found.certs.is_empty() && !are_named {
            webpki_root_certs::TLS_SERVER_ROOT_CERTS.to_vec()
        } else {
            found.certs
        }
    });
    &AUTHORITIES
}
