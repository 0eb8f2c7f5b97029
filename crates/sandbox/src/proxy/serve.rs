//! Serves the command's requests: tunnels what may be tunnelled, and checks and passes on the rest.

use std::convert::Infallible;
use std::io::{self, BufRead};
use std::sync::Arc;

use aforge_core::split_port;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HOST, HeaderValue, PROXY_AUTHORIZATION, UPGRADE};
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Mutex;

use super::Shared;
use super::token::{RedactingBody, Token};
use super::upstream::{self, Duplex, Unreached};

const TLS_HANDSHAKE: u8 = 0x16;
const TUNNEL_BUFFER: usize = 64 * 1024;
/// The first describe one connection, and the rest would make a server take a read for something else.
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
const GIT_READS: [(&str, &str); 2] = [
    ("/git-upload-pack", "application/x-git-upload-pack-request"),
    ("/info/lfs/objects/batch", "application/vnd.git-lfs+json"),
];
const NPM_AUDITS: [&str; 2] = ["/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick"];

type ProxyResponse = Response<UnsyncBoxBody<Bytes, hyper::Error>>;

#[derive(Clone, PartialEq, Eq)]
struct Origin {
    /// In lower case, with its port.
    host: String,
    is_secure: bool,
}

/// One connection from the command, and the last connection made on its behalf.
struct Client {
    shared: Arc<Shared>,
    /// Inside a `CONNECT`, where every request goes to the host that it named.
    origin: Option<Origin>,
    onward: Mutex<Option<Onward>>,
}

struct Onward {
    origin: Origin,
    sender: SendRequest<Incoming>,
    is_private: bool,
    relayed: Option<Option<HeaderValue>>,
}

pub(super) async fn accept(listener: std::net::TcpListener, shared: Arc<Shared>) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let own_port = listener.local_addr()?.port();
    loop {
        match listener.accept().await {
            Ok((stream, peer)) if is_this_users(peer.port(), own_port) && stream.set_nodelay(true).is_ok() => {
                serve(Box::new(stream), Arc::clone(&shared), None)
            }
            Ok(_) => {}
            // Most likely there are no descriptors to spare until some connection ends.
            Err(_) => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
        }
    }
}

/// Any user of this machine can connect to a loopback port, and must not get this user's tokens.
fn is_this_users(peer_port: u16, own_port: u16) -> bool {
    let user = rustix::process::geteuid().as_raw().to_string();
    let (from, to) = (format!("0100007F:{peer_port:04X}"), format!("0100007F:{own_port:04X}"));
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|table| std::fs::File::open(table).ok());
    tables.flat_map(|table| io::BufReader::new(table).lines().map_while(Result::ok)).any(|line| {
        matches!(line.split_ascii_whitespace().collect::<Vec<_>>().as_slice(),
            [_, local, remote, "01", _, _, _, owner, ..] if local.ends_with(&from) && remote.ends_with(&to) && *owner == user)
    })
}

fn serve(stream: Box<dyn Duplex>, shared: Arc<Shared>, origin: Option<Origin>) {
    let client = Arc::new(Client { shared, origin, onward: Mutex::default() });
    let service = hyper::service::service_fn(move |request| {
        let client = Arc::clone(&client);
        async move { Ok::<_, Infallible>(client.answer(request).await) }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    tokio::spawn(
        server
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades(),
    );
}

fn plain_answer(status: StatusCode, text: String) -> ProxyResponse {
    let mut answer = Response::new(Full::from(text).map_err(|never| match never {}).boxed_unsync());
    *answer.status_mut() = status;
    answer
}

fn origin_of(url: &Uri) -> Option<Origin> {
    let (name, is_secure) = (url.host()?.trim_end_matches('.').to_ascii_lowercase(), url.scheme_str() == Some("https"));
    let is_name =
        !name.is_empty() && name.len() < 256 && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._:[]".contains(c));
    let host = format!("{name}:{}", url.port_u16().unwrap_or(if is_secure { 443 } else { 80 }));
    is_name.then_some(Origin { host, is_secure })
}

fn only_reads(request: &Request<Incoming>) -> bool {
    match *request.method() {
        Method::GET | Method::HEAD | Method::OPTIONS => {
            request.body().is_end_stream() && !request.headers().contains_key(UPGRADE)
        }
        _ => false,
    }
}

/// Git fetches, and npm audits, with a POST.
fn is_reading_post(request: &Request<Incoming>) -> bool {
    let (path, kind) =
        (request.uri().path(), request.headers().get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes));
    let is_git = GIT_READS.iter().any(|(ending, wanted)| path.ends_with(ending) && kind.starts_with(wanted.as_bytes()));
    request.method() == Method::POST && request.uri().query().is_none() && (is_git || NPM_AUDITS.contains(&path))
}

impl Client {
    async fn answer(&self, request: Request<Incoming>) -> ProxyResponse {
        let Some(origin) = self.origin.clone().or_else(|| origin_of(request.uri())) else {
            return plain_answer(
                StatusCode::BAD_REQUEST,
                "aforge: this is a proxy; ask it for a whole URL\n".to_owned(),
            );
        };
        let answered = match (request.method(), &self.origin) {
            (&Method::CONNECT, None) => self.connect(request, &origin.host).await,
            (&Method::CONNECT, Some(_)) => Err(Unreached::Failed("a tunnel cannot hold another".to_owned())),
            _ => self.pass_on(request, &origin).await,
        };
        match answered {
            Ok(answer) => answer,
            Err(Unreached::Refused(reason)) => {
                self.shared.access.note_refusal(&origin.host, &reason);
                plain_answer(StatusCode::FORBIDDEN, format!("aforge refused {}: {reason}\n", origin.host))
            }
            Err(Unreached::Failed(cause)) => {
                plain_answer(StatusCode::BAD_GATEWAY, format!("aforge could not reach {}: {cause}\n", origin.host))
            }
        }
    }

    /// Nothing about a host is looked up until it is permitted, since a name can carry data too.
    async fn connect(&self, request: Request<Incoming>, host: &str) -> Result<ProxyResponse, Unreached> {
        let (shared, host) = (Arc::clone(&self.shared), host.to_owned());
        if shared.access.may_tunnel(&host) {
            let mut far = upstream::connect(&host, false, shared.access.listed()).await?.stream;
            shared.access.note_contact(&host);
            tokio::spawn(async move {
                let mut near = TokioIo::new(hyper::upgrade::on(request).await.map_err(io::Error::other)?);
                tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, TUNNEL_BUFFER, TUNNEL_BUFFER).await
            });
        } else {
            tokio::spawn(async move {
                if look_inside(request, &shared, &host)
                    .await
                    .is_err_and(|error| error.kind() == io::ErrorKind::InvalidData)
                {
                    let reason = format!(
                        "the program does not trust aforge's proxy; ask for a tunnel with `aforge run --allow-host {host}`"
                    );
                    shared.access.note_refusal(&host, &reason);
                }
            });
        }
        Ok(plain_answer(StatusCode::OK, String::new()))
    }

    async fn pass_on(&self, mut request: Request<Incoming>, origin: &Origin) -> Result<ProxyResponse, Unreached> {
        let (access, host) = (&self.shared.access, origin.host.as_str());
        let reads = only_reads(&request) || is_reading_post(&request);
        access.permit(host, !reads).await.map_err(Unreached::Refused)?;

        let mut slot = self.onward.lock().await;
        let mut usable = slot.take().filter(|onward| onward.origin == *origin);
        if let Some(onward) = &mut usable
            && onward.sender.ready().await.is_err()
        {
            usable = None;
        }
        let onward = slot.insert(match usable {
            Some(onward) => onward,
            None => self.open(origin).await?,
        });
        access.note_contact(host);

        // Only the host that was checked is named, so a shared front end cannot be led to another.
        let named = host.strip_suffix(if origin.is_secure { ":443" } else { ":80" }).unwrap_or(host);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let target = if onward.relayed.is_some() { format!("http://{named}{path}") } else { path.to_owned() };
        *request.uri_mut() = target.parse().map_err(io::Error::other)?;
        let headers = request.headers_mut();
        DROPPED_HEADERS.iter().for_each(|name| _ = headers.remove(*name));
        headers.insert(HOST, named.parse().map_err(io::Error::other)?);
        headers.extend(onward.relayed.clone().flatten().map(|login| (PROXY_AUTHORIZATION, login)));

        let token = access.credential_for(host).map(|credential| match origin.is_secure || onward.is_private {
            true => Token::load(&credential),
            false => Err("its token was not added, since the request would cross the internet unencrypted".to_owned()),
        });
        let token = token.and_then(|token| token.inspect_err(|reason| access.note_refusal(host, reason)).ok());
        token.iter().for_each(|token| token.add_to(headers));
        let (mut head, body) = onward.sender.send_request(request).await?.into_parts();
        let Some(token) = token else { return Ok(Response::from_parts(head, body.boxed_unsync())) };
        if head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(Unreached::Failed(
                "its answer is compressed, and so cannot be searched for the token".to_owned(),
            ));
        }
        token.redact_headers(&mut head.headers);
        head.extensions.clear();
        Ok(Response::from_parts(head, RedactingBody { body: Some(body), token, held_back: Vec::new() }.boxed_unsync()))
    }

    async fn open(&self, origin: &Origin) -> Result<Onward, Unreached> {
        let mut link = upstream::connect(&origin.host, !origin.is_secure, self.shared.access.listed()).await?;
        if origin.is_secure {
            let connector = self.shared.authority.connector()?;
            let name = split_port(&origin.host).0.to_owned().try_into().map_err(io::Error::other)?;
            link.stream = Box::new(connector.connect(name, link.stream).await?);
        }
        let mut client = hyper::client::conn::http1::Builder::new();
        let (sender, connection) = client.preserve_header_case(true).handshake(TokioIo::new(link.stream)).await?;
        tokio::spawn(connection);
        Ok(Onward { origin: origin.clone(), sender, is_private: link.is_private, relayed: link.relayed })
    }
}

/// Serves what comes through a `CONNECT` as requests. Some clients send plain HTTP that way.
async fn look_inside(request: Request<Incoming>, shared: &Arc<Shared>, host: &str) -> io::Result<()> {
    let mut near = BufReader::new(TokioIo::new(hyper::upgrade::on(request).await.map_err(io::Error::other)?));
    let is_secure = near.fill_buf().await?.first() == Some(&TLS_HANDSHAKE);
    let stream: Box<dyn Duplex> = match is_secure {
        true => Box::new(shared.authority.acceptor(split_port(host).0)?.accept(near).await?),
        false => Box::new(near),
    };
    serve(stream, Arc::clone(shared), Some(Origin { host: host.to_owned(), is_secure }));
    Ok(())
}
