//! The run's own certificate authority. Its key is never stored, and only that run's command trusts it.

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

/// Each names a file of all the certificates that some tool trusts.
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

/// Where npm, pip, cargo and git are told of further certificates, from the home. The variables override these.
const NPM_SETTINGS: [&str; 4] = [".npmrc", "/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"];
const OTHER_SETTINGS: [&str; 6] =
    [".config/pip/pip.conf", ".pip/pip.conf", "/etc/pip.conf", ".cargo/config.toml", ".gitconfig", "/etc/gitconfig"];
const BUNDLE_KEYS: [&str; 4] = ["cafile", "cert", "cainfo", "sslcainfo"];

pub(super) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
    /// What the user's own tools trust, as PEM.
    roots: Vec<u8>,
    /// With a bundle of its own npm ignores Node's. It is slow to load one, so it gets ours only then.
    npm_has_bundle: bool,
    connector: OnceLock<TlsConnector>,
}

impl Authority {
    pub(super) fn new(scratch: &Path) -> io::Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "aforge, for one run");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let issuer =
            KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(params, key)).map_err(io::Error::other)?;

        let named = |name: &str| std::env::var_os(name).map(PathBuf::from);
        let npms: Vec<PathBuf> = bundles_named_in(&NPM_SETTINGS).chain(named(NPM_VARIABLE)).collect();
        let npm_has_bundle = !npms.is_empty();
        let theirs = BUNDLE_VARIABLES.into_iter().chain([NODE_VARIABLE]).filter_map(named);
        let theirs = theirs.chain(npms).chain(bundles_named_in(&OTHER_SETTINGS));
        let roots = contents(openssl_probe::probe().cert_file.into_iter().chain(theirs).collect());
        let (folder, own) = (TempDir::with_prefix_in("trust-", scratch)?, issuer.pem().into_bytes());
        std::fs::write(folder.path().join("all.pem"), [&own[..], &roots].concat())?;
        std::fs::write(folder.path().join("node.pem"), [own, contents(Vec::from_iter(named(NODE_VARIABLE)))].concat())?;
        std::fs::write(
            folder.path().join("wgetrc"),
            format!("ca_certificate = {}/all.pem\n", folder.path().display()),
        )?;
        Ok(Self { issuer, folder, roots, npm_has_bundle, connector: OnceLock::new() })
    }

    pub(super) fn variables(&self) -> impl Iterator<Item = (OsString, OsString)> {
        let files = BUNDLE_VARIABLES
            .map(|name| (name, "all.pem"))
            .into_iter()
            .chain([(NODE_VARIABLE, "node.pem"), ("SYSTEM_WGETRC", "wgetrc")]);
        let files = files.chain(self.npm_has_bundle.then_some((NPM_VARIABLE, "all.pem")));
        files.map(|(name, file)| (name.into(), self.folder.path().join(file).into()))
    }

    /// The proxy's thread shares this value, and the process may end before that thread drops it.
    pub(super) fn remove_files(&self) {
        // They are public certificates, so if they stay they are only litter.
        let _ = std::fs::remove_dir_all(self.folder.path());
    }

    /// Speaks as `name` to the command.
    pub(super) fn acceptor(&self, name: &str) -> io::Result<TlsAcceptor> {
        let mut params = CertificateParams::new([name.to_owned()]).map_err(io::Error::other)?;
        params.distinguished_name.push(DnType::CommonName, "aforge proxy");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(io::Error::other)?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let config = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let config = config
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], key);
        let mut config = config.map_err(io::Error::other)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }

    /// Checks the real host against what the user's own tools trust.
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

fn bundles_named_in(settings: &[&str]) -> impl Iterator<Item = PathBuf> {
    let home = std::env::home_dir().unwrap_or_default();
    let text: String = settings
        .iter()
        .filter_map(|file| std::fs::read_to_string(home.join(file)).ok())
        .map(|text| text + "\n")
        .collect();
    let values = text
        .lines()
        .filter_map(|line| line.split_once('='))
        .filter(|(key, _)| BUNDLE_KEYS.contains(&key.trim().to_lowercase().as_str()));
    let paths = values.map(|(_, value)| home.join(value.trim().trim_matches(['"', '\'']).trim_start_matches("~/")));
    paths.collect::<Vec<_>>().into_iter()
}

/// A bundle can hold a client's private key too, and that must not be copied to where the command can read it.
fn contents(mut files: Vec<PathBuf>) -> Vec<u8> {
    files.sort();
    files.dedup();
    let texts = files.iter().filter(|file| file.is_file()).filter_map(|file| std::fs::read(file).ok());
    texts.filter(|text| memchr::memmem::find(text, b"PRIVATE KEY").is_none()).collect::<Vec<_>>().join(&b'\n')
}
