//! Signs in to an MCP server with OAuth, and keeps its tokens fresh. The official SDK speaks the protocol.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use aforge_core::{Digest, start_of};
use aforge_engine::{Engine, choose_tls_provider, expand_variables, read_json, replace_json};
use aforge_judge::{Endpoint, ServerSettings};
use reqwest::Url;
use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationRequest, AuthorizationSession, CredentialRefreshGuard,
    CredentialStore, StoredCredentials,
};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

const FOLDER: &str = "logins-v1";
const PATIENCE: Duration = Duration::from_secs(300);
/// A browser opens spare connections on which it sends nothing.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REQUEST_BYTES: u64 = 64 << 10;

/// The tokens for one address. They go to no other, whatever a server's name later means.
#[derive(Clone)]
pub struct Login {
    url: Url,
    file: PathBuf,
}

/// For a server that does not let clients register themselves.
#[derive(Default)]
pub struct Registration {
    pub client_id: Option<String>,
    /// The loopback port of the client's redirect address, or 0 for any.
    pub port: u16,
}

impl Login {
    /// Fails unless the server is an MCP server on HTTP.
    pub fn of(engine: &Engine, settings: &ServerSettings) -> Result<Self, String> {
        let Endpoint::Mcp(url) = &settings.endpoint else {
            return Err("only a server with a `url` can be signed in to".to_owned());
        };
        let url = Url::parse(&expand_variables(url).map_err(|error| error.to_string())?);
        let url = url.map_err(|error| format!("its address is not a URL: {error}"))?;
        let name = format!("{:.32}.json", Digest::of_bytes(url.as_str().as_bytes()).as_str());
        Ok(Self { url, file: engine.folders.state.join(FOLDER).join(name) })
    }

    pub fn exists(&self) -> bool {
        self.file.exists()
    }

    /// Has the person approve aforge in their browser. `show` is given the page to open.
    pub async fn sign_in(&self, registration: Registration, show: impl FnOnce(&Url)) -> Result<(), String> {
        let listener = TcpListener::bind(("127.0.0.1", registration.port)).await;
        let listener = listener.map_err(|error| format!("port {} cannot be used: {error}", registration.port))?;
        let own = format!("http://{}", listener.local_addr().map_err(|error| error.to_string())?);
        let mut manager = self.manager().await.map_err(in_words)?;
        let found = manager.resolve_metadata().await.map_err(in_words)?;
        manager.set_metadata(found.metadata);
        let request = AuthorizationRequest::new(format!("{own}/callback")).with_client_name("aforge");
        let request = registration.client_id.into_iter().fold(request, AuthorizationRequest::with_preregistered_client);
        let session = AuthorizationSession::new(manager, request).await.map_err(|(_, error)| in_words(error))?;
        let page = Url::parse(session.get_authorization_url()).ok();
        let page = page.filter(|page| ["https", "http"].contains(&page.scheme()));
        let page = page.ok_or("its sign-in page is no web page")?;
        show(&page);

        let called = timeout(PATIENCE, await_callback(&listener, &own, parameter(&page, "state")))
            .await
            .or(Err("nobody signed in within five minutes"))?;
        let (mut browser, target) = called.map_err(|error| error.to_string())?;
        let exchanged = match parameter(&target, "error") {
            Some(error) => {
                Err(start_of(&format!("{error} {}", parameter(&target, "error_description").unwrap_or_default()), 300))
            }
            None => session.handle_callback_url(target.as_str()).await.map(drop).map_err(in_words),
        };
        let words = if exchanged.is_ok() {
            "aforge is signed in. You can close this page."
        } else {
            "That failed; see the terminal."
        };
        // The outcome is the same if the page has been closed.
        let _ =
            browser.write_all(format!("HTTP/1.0 200 OK\r\ncontent-type: text/plain\r\n\r\n{words}\n").as_bytes()).await;
        exchanged
    }

    /// Removes the tokens from this machine.
    pub fn sign_out(&self) -> std::io::Result<()> {
        if self.exists() { std::fs::remove_file(&self.file) } else { Ok(()) }
    }

    /// Returns what gives a fresh token for each request.
    pub(crate) async fn resume(&self) -> Result<AuthorizationManager, String> {
        let mut manager = self.manager().await.map_err(in_words)?;
        manager.initialize_from_store().await.map_err(in_words)?;
        Ok(manager)
    }

    async fn manager(&self) -> Result<AuthorizationManager, AuthError> {
        choose_tls_provider();
        // The address is from the user's own settings, and a company's sign-in server is often on its private network.
        let mut manager = AuthorizationManager::new_allowing_private_addresses(self.url.clone()).await?;
        manager.set_credential_store(self.clone());
        Ok(manager)
    }
}

fn parameter(url: &Url, name: &str) -> Option<String> {
    url.query_pairs().find(|(known, _)| known == name).map(|(_, value)| value.into_owned())
}

/// Returns the connection on which the browser came back, and the address that it asked for. A request with another
/// `state`, as from an old tab, is passed over.
async fn await_callback(listener: &TcpListener, own: &str, state: Option<String>) -> std::io::Result<(TcpStream, Url)> {
    loop {
        let (mut stream, _) = listener.accept().await?;
        let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).lines();
        let reading = async {
            let first = lines.next_line().await.ok()??;
            while !lines.next_line().await.ok()??.is_empty() {}
            Url::parse(&format!("{own}{}", first.split(' ').nth(1)?)).ok()
        };
        if let Ok(Some(target)) = timeout(REQUEST_TIMEOUT, reading).await
            && target.path() == "/callback"
            && parameter(&target, "state") == state
        {
            return Ok((stream, target));
        }
    }
}

pub(crate) fn in_words(error: AuthError) -> String {
    match error {
        AuthError::AuthorizationRequired => {
            "its sign-in has ended; run `aforge federation login` with its name".to_owned()
        }
        other => start_of(&other.to_string(), 300),
    }
}

fn unstored(error: impl ToString) -> AuthError {
    AuthError::CredentialStoreError(error.to_string())
}

#[async_trait::async_trait]
impl CredentialStore for Login {
    async fn load(&self) -> Result<Option<StoredCredentials>, AuthError> {
        read_json(&self.file).map_err(unstored)
    }

    async fn save(&self, credentials: StoredCredentials) -> Result<(), AuthError> {
        self.file.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(unstored)?;
        replace_json(&self.file, &credentials).map_err(unstored)
    }

    async fn clear(&self) -> Result<(), AuthError> {
        self.sign_out().map_err(unstored)
    }

    /// A refresh token may work only once, so two processes must not spend it at the same time.
    async fn acquire_refresh_guard(&self) -> Result<Option<CredentialRefreshGuard>, AuthError> {
        let lock = File::create(self.file.with_extension("lock")).map_err(unstored)?;
        let locked = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await.map_err(unstored)?;
        Ok(Some(CredentialRefreshGuard::new(locked.map_err(unstored)?)))
    }
}
