//! Each run has its own certificate authority. Its key is never stored, and only that run's command trusts it.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use tempfile::TempDir;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::java;

/// Each of these variables names a file of all the certificates that some tool trusts.
const BUNDLE_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "NIX_SSL_CERT_FILE",
    "DENO_CERT",
];
/// Node reads all of this file at every start, so it gets a short one.
const NODE_VARIABLE: &str = "NODE_EXTRA_CA_CERTS";
const NPM_VARIABLE: &str = "npm_config_cafile";

/// These files, and those in [`OTHER_SETTINGS`], tell npm, pip, cargo and git of further certificates. A relative path
/// starts at the home. The variables override these files.
const NPM_SETTINGS: [&str; 4] = [".npmrc", "/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"];
const OTHER_SETTINGS: [&str; 6] =
    [".config/pip/pip.conf", ".pip/pip.conf", "/etc/pip.conf", ".cargo/config.toml", ".gitconfig", "/etc/gitconfig"];
const BUNDLE_KEYS: [&str; 4] = ["cafile", "cert", "cainfo", "sslcainfo"];

/// Signs the certificates with which the proxy answers TLS, and knows which real authorities the user trusts.
pub(super) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
    /// These are the certificates that the user's own tools trust, as PEM.
    roots: Vec<u8>,
    /// With a bundle of its own npm ignores Node's. It is slow to load one, so it gets ours only then.
    npm_has_bundle: bool,
    connector: OnceLock<TlsConnector>,
}

impl Authority {
    /// Generates an authority, and writes the bundles that include it to a new folder under `scratch`.
    pub(super) fn new(scratch: &Path) -> io::Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "aforge, for one run");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let issuer = CertifiedIssuer::self_signed(params, key).map_err(io::Error::other)?;

        let mut bundles = bundles_named_in(&NPM_SETTINGS);
        bundles.extend(path_in_variable(NPM_VARIABLE));
        let npm_has_bundle = !bundles.is_empty();
        bundles.extend(BUNDLE_VARIABLES.into_iter().filter_map(path_in_variable));
        bundles.extend(path_in_variable(NODE_VARIABLE));
        bundles.extend(bundles_named_in(&OTHER_SETTINGS));
        bundles.extend(openssl_probe::probe().cert_file);
        let roots = read_bundles(bundles);

        let folder = TempDir::with_prefix_in("trust-", scratch)?;
        let own_certificate = issuer.pem().into_bytes();
        std::fs::write(folder.path().join("all.pem"), [&own_certificate[..], &roots].concat())?;
        let node_roots = read_bundles(Vec::from_iter(path_in_variable(NODE_VARIABLE)));
        std::fs::write(folder.path().join("node.pem"), [own_certificate, node_roots].concat())?;
        let wget_settings = format!("ca_certificate = {}/all.pem\n", folder.path().display());
        std::fs::write(folder.path().join("wgetrc"), wget_settings)?;
        Ok(Self { issuer, folder, roots, npm_has_bundle, connector: OnceLock::new() })
    }

    /// Returns the environment variables that make the command's tools trust this authority.
    pub(super) fn variables(&self) -> Vec<(OsString, OsString)> {
        let path_of = |file: &str| self.folder.path().join(file).into_os_string();
        let mut variables = Vec::new();
        for name in BUNDLE_VARIABLES {
            variables.push((name.into(), path_of("all.pem")));
        }
        variables.push((NODE_VARIABLE.into(), path_of("node.pem")));
        variables.push(("SYSTEM_WGETRC".into(), path_of("wgetrc")));
        if self.npm_has_bundle {
            variables.push((NPM_VARIABLE.into(), path_of("all.pem")));
        }
        variables
    }

    /// Writes what the bundles hold as a key store for Java, which reads no PEM, and returns its path.
    pub(super) fn write_java_store(&self) -> io::Result<PathBuf> {
        let mut certificates = vec![self.issuer.der().clone()];
        certificates.extend(CertificateDer::pem_slice_iter(&self.roots).flatten());
        certificates.extend(java::trusted_already());
        let path = self.folder.path().join("java.jks");
        std::fs::write(&path, java::store(&certificates))?;
        Ok(path)
    }

    /// Removes the bundles now. The proxy's thread shares this value, and the process may end before that thread drops
    /// it.
    pub(super) fn remove_files(&self) {
        // They are public certificates, so if they stay they do no harm.
        let _ = std::fs::remove_dir_all(self.folder.path());
    }

    /// Returns a TLS acceptor that presents itself to the command as the host `name`.
    pub(super) fn acceptor(&self, name: &str) -> io::Result<TlsAcceptor> {
        let mut params = CertificateParams::new([name.to_owned()]).map_err(io::Error::other)?;
        params.distinguished_name.push(DnType::CommonName, "aforge proxy");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(io::Error::other)?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], key)
            .map_err(io::Error::other)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }

    /// Returns a TLS connector that checks the real host against what the user's own tools trust.
    pub(super) fn connector(&self) -> io::Result<&TlsConnector> {
        let config = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let config = config.map_err(io::Error::other)?;
        Ok(self.connector.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&self.roots).flatten());
            Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into()
        }))
    }
}

#[expect(deprecated, reason = "ring has no post-quantum exchange, but builds in a fraction of the other's time")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(tokio_rustls::rustls::crypto::ring::default_provider())
}

fn path_in_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).map(PathBuf::from)
}

/// Returns the certificate bundles that these settings files name.
fn bundles_named_in(settings: &[&str]) -> Vec<PathBuf> {
    let home = std::env::home_dir().unwrap_or_default();
    let mut bundles = Vec::new();
    for file in settings {
        let Ok(text) = std::fs::read_to_string(home.join(file)) else {
            continue;
        };
        for line in text.lines() {
            let Some((key, value)) = line.split_once('=') else {
                continue;
            };
            if BUNDLE_KEYS.contains(&key.trim().to_lowercase().as_str()) {
                let path = value.trim().trim_matches(['"', '\'']).trim_start_matches("~/");
                bundles.push(home.join(path));
            }
        }
    }
    bundles
}

/// Joins the contents of the bundles that can be read.
fn read_bundles(mut files: Vec<PathBuf>) -> Vec<u8> {
    files.sort();
    files.dedup();
    let mut texts = Vec::new();
    for file in files {
        if !file.is_file() {
            continue;
        }
        let Ok(text) = std::fs::read(&file) else {
            continue;
        };
        // A bundle can hold a client's private key too, and that must not be copied to where the command can read it.
        if memchr::memmem::find(&text, b"PRIVATE KEY").is_some() {
            tracing::debug!("left out a certificate bundle that holds a private key");
            continue;
        }
        texts.push(text);
    }
    texts.join(&b'\n')
}
