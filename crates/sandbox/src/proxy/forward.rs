//! Checks one request, adds the logins that it may have, and passes it on to its host.

use std::io::{self};

use aforge_core::{host_matches, split_port};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;

use super::access::Want;
use super::access::without_default_port;
use super::git::GitRequest;
use super::github;
use super::outbound::SpooledBody;
use super::reads::only_reads;
use super::serve::{Client, Origin, ProxyResponse};
use super::token::{RedactingBody, Redaction, Token};
use super::upstream::{self, Route, UpstreamError};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use hyper::header::AUTHORIZATION;

/// These headers are not passed on. The first six describe one connection, and the rest would make a server take a read
/// for something else.
const DROPPED_HEADERS: [&str; 9] = [
    "connection",
    "proxy-connection",
    "proxy-authorization",
    "keep-alive",
    "upgrade",
    "te",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
];

/// A connection to a host, which may serve the client's next request too.
pub(super) struct Upstream {
    origin: Origin,
    sender: SendRequest<SpooledBody>,
    is_private: bool,
    route: Route,
}

impl Client {
    /// Checks one request, sends it to its host, and returns the host's response.
    pub(super) async fn forward(
        &self,
        request: Request<Incoming>,
        origin: &Origin,
    ) -> Result<ProxyResponse, UpstreamError> {
        let outbound = &self.shared.outbound;
        let sends = !only_reads(&request, outbound.registries().any(|registry| host_matches(registry, &origin.host)));
        let scheme = if origin.is_secure { "https" } else { "http" };
        let git = GitRequest::of(
            &request,
            &format!("{scheme}://{}", without_default_port(&origin.host)),
            outbound.door.as_ref(),
        );
        let mut request = outbound.spool(request).await?;
        self.permit(&mut request, origin, sends, git.as_ref()).await?;

        let mut slot = self.upstream.lock().await;
        let upstream = self.connected(&mut slot, origin).await?;
        self.shared.access.note_contact(&origin.host);
        rewrite_request(&mut request, origin, &upstream.route)?;
        let mut spellings = self.swap_stand_ins(&mut request, origin, upstream.is_private)?;
        if let Some(token) = self.token_for(origin, upstream.is_private) {
            token.add_to(request.headers_mut());
            spellings.extend(token.spellings);
        }
        if !spellings.is_empty() {
            // A compressed answer could not be searched.
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            return redact_response(upstream.sender.send_request(request).await?, Redaction(spellings));
        }
        let is_safe_for_login = (origin.is_secure || upstream.is_private) && !outbound.is_served_by_job(&origin.host);
        let response = match git.filter(|_| is_safe_for_login && !request.headers().contains_key(AUTHORIZATION)) {
            Some(git) => self.send_for_git(&mut slot, request, origin, &git).await?,
            None => upstream.sender.send_request(request).await?,
        };
        Ok(response.map(BodyExt::boxed_unsync))
    }

    async fn permit(
        &self,
        request: &mut Request<SpooledBody>,
        origin: &Origin,
        sends: bool,
        git: Option<&GitRequest>,
    ) -> Result<(), UpstreamError> {
        let (access, outbound) = (&self.shared.access, &self.shared.outbound);
        let granted =
            outbound.door.as_ref().and_then(|door| door.rights.github).filter(|_| origin.host == github::API_HOST);
        // Without the user's token, a request that adds would go to somebody else's account.
        let is_named = granted.is_some()
            && outbound.has_stand_in(request)
            && github::access_for(request).is_some_and(|needed| Some(needed) <= granted);
        let is_for_own_remote = match git {
            Some(git) => git.is_for_own_remote().await?,
            None => false,
        };
        // The approval of a secret opens its host too, so the person is asked once.
        for name in outbound.needing_approval(request, &origin.host, sends, is_named || is_for_own_remote)? {
            access.permit(&origin.host, Want::Secret(name)).await.map_err(UpstreamError::Refused)?;
        }
        if let Some(git) = git
            && git.permit(request, access.allows(&origin.host, &Want::Read)).await?
        {
            access.open_for_git(&origin.host);
            return Ok(());
        }
        let (host, path) = (origin.host.as_str(), request.uri().path());
        if sends && host == "packagist.org:443" && path == "/downloads/" {
            return Err(UpstreamError::Refused(
                "Composer's count of downloads is not sent, and is not needed".to_owned(),
            ));
        }
        // Go's proxy leads to this bucket for a large module. Any other there may be a stranger's.
        let is_of_go = !sends && host == "storage.googleapis.com:443" && path.starts_with("/proxy-golang-org-prod/");
        let host = if is_of_go && !path.contains("..") && !path.contains('%') { "proxy.golang.org:443" } else { host };
        let want = if sends && !is_named { Want::Send } else { Want::Read };
        access.permit(host, want).await.map_err(UpstreamError::Refused)
    }

    /// Logs in as git would: only once the remote has asked for it. Git's first request has no body, so it can be sent again.
    async fn send_for_git(
        &self,
        slot: &mut Option<Upstream>,
        mut request: Request<SpooledBody>,
        origin: &Origin,
        git: &GitRequest,
    ) -> Result<Response<Incoming>, UpstreamError> {
        let mut login = git.known_login();
        if login.is_none() && git.is_lfs {
            login = git.find_login().await?;
        } else if login.is_none() && request.body().is_empty() {
            let (head, _) = request.into_parts();
            request = Request::from_parts(head.clone(), SpooledBody::empty());
            let first = Request::from_parts(head, SpooledBody::empty());
            let response = self.connected(slot, origin).await?.sender.send_request(first).await?;
            if response.status() == StatusCode::UNAUTHORIZED {
                login = git.find_login().await?;
            }
            if login.is_none() {
                return Ok(response);
            }
            *slot = None;
        }
        if let Some(login) = login {
            let header = format!("Basic {}", BASE64_STANDARD.encode(login));
            request.headers_mut().insert(AUTHORIZATION, header.try_into().map_err(io::Error::other)?);
        }
        Ok(self.connected(slot, origin).await?.sender.send_request(request).await?)
    }

    /// Returns a connection to `origin`, which is the last one if that can take another request.
    async fn connected<'a>(
        &self,
        slot: &'a mut Option<Upstream>,
        origin: &Origin,
    ) -> Result<&'a mut Upstream, UpstreamError> {
        let upstream = match reusable(slot.take(), origin).await {
            Some(upstream) => upstream,
            None => self.open(origin).await?,
        };
        Ok(slot.insert(upstream))
    }

    /// Puts real values in the place of the request's stand-ins, and returns their spellings.
    fn swap_stand_ins(
        &self,
        request: &mut Request<SpooledBody>,
        origin: &Origin,
        is_private: bool,
    ) -> Result<Vec<Vec<u8>>, UpstreamError> {
        let outbound = &self.shared.outbound;
        if !outbound.has_stand_in(request) {
            return Ok(Vec::new());
        }
        if !origin.is_secure && !is_private {
            return Err(UpstreamError::Refused(
                "its secret would cross the internet unencrypted; use https".to_owned(),
            ));
        }
        if outbound.is_served_by_job(&origin.host) {
            return Err(UpstreamError::Refused(
                "a governed command listens there, and would get the secret".to_owned(),
            ));
        }
        Ok(outbound.swap(request)?)
    }

    /// Loads the token that requests to `origin` get. If there is one and it cannot be added, the reason is recorded.
    fn token_for(&self, origin: &Origin, is_private: bool) -> Option<Token> {
        let access = &self.shared.access;
        let credential = access.credential_for(&origin.host)?;
        if !origin.is_secure && !is_private {
            tracing::debug!(host = origin.host, "the proxy added no token to an unencrypted request");
            let reason = "its token was not added, since the request would cross the internet unencrypted";
            access.note_refusal(&origin.host, reason);
            return None;
        }
        match Token::load(&credential) {
            Ok(token) => Some(token),
            Err(reason) => {
                tracing::debug!(host = origin.host, "the proxy could not load a host's token");
                access.note_refusal(&origin.host, &reason);
                None
            }
        }
    }

    async fn open(&self, origin: &Origin) -> Result<Upstream, UpstreamError> {
        let mut link = upstream::connect(&origin.host, !origin.is_secure, &self.shared.access).await?;
        if origin.is_secure {
            let connector = self.shared.authority.connector()?;
            let name = split_port(&origin.host).0.to_owned().try_into().map_err(io::Error::other)?;
            link.stream = Box::new(connector.connect(name, link.stream).await?);
        }
        let mut client = hyper::client::conn::http1::Builder::new();
        let (sender, connection) = client.preserve_header_case(true).handshake(TokioIo::new(link.stream)).await?;
        tokio::spawn(connection);
        Ok(Upstream { origin: origin.clone(), sender, is_private: link.is_private, route: link.route })
    }
}

/// Returns the last connection, if it leads to `origin` and can take another request.
async fn reusable(last: Option<Upstream>, origin: &Origin) -> Option<Upstream> {
    let mut upstream = last?;
    if upstream.origin != *origin {
        return None;
    }
    if upstream.sender.ready().await.is_err() {
        return None;
    }
    Some(upstream)
}

/// Addresses a request to the host that was checked and no other, so that a shared front end cannot be led elsewhere.
fn rewrite_request(request: &mut Request<SpooledBody>, origin: &Origin, route: &Route) -> io::Result<()> {
    let default_port = if origin.is_secure { ":443" } else { ":80" };
    let host = origin.host.strip_suffix(default_port).unwrap_or(&origin.host);
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let target = match route {
        Route::Direct => path.to_owned(),
        Route::UsersProxy { .. } => format!("http://{host}{path}"),
    };
    *request.uri_mut() = target.parse().map_err(io::Error::other)?;
    let headers = request.headers_mut();
    for name in DROPPED_HEADERS {
        headers.remove(name);
    }
    headers.insert(HOST, host.parse().map_err(io::Error::other)?);
    if let Route::UsersProxy { login: Some(login) } = route {
        headers.insert(PROXY_AUTHORIZATION, login.clone());
    }
    Ok(())
}

/// Removes the secrets that its request carried from the headers and the body of a response.
fn redact_response(response: Response<Incoming>, redaction: Redaction) -> Result<ProxyResponse, UpstreamError> {
    let (mut head, body) = response.into_parts();
    if head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(UpstreamError::Failed(
            "its answer is compressed, and so cannot be searched for the token".to_owned(),
        ));
    }
    redaction.redact_headers(&mut head.headers);
    head.extensions.clear();
    Ok(Response::from_parts(head, RedactingBody::new(body, redaction).boxed_unsync()))
}
