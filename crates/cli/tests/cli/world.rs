//! A small internet in network namespaces of its own: one far machine, with a public, a private and a link-local
//! address, under several names.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::machine::{Machine, lacks};

pub(crate) const PUBLIC_ADDRESS: &str = "192.0.2.10";
pub(crate) const GIT_LOGIN: &str = "dev:Gg5-password-220";

/// Runs as the first process of a namespace, so that when its input closes, everything in it ends.
const SET_UP: &str = r#"
    set -e; cd "$1"
    names="registry.npmjs.org files.pythonhosted.org github.com api.github.com api.example.test other.example.test"
    names+=" storage.googleapis.com packagist.org"
    printf '127.0.0.1 localhost\n192.0.2.10 %s\n10.9.0.10 inside.example.test\n169.254.9.10 near.example.test\n' "$names" > hosts
    mount --bind hosts /etc/hosts && mount -t tmpfs none /run && mkdir /run/sshd
    key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    openssl req -x509 $key -subj /CN=root -addext keyUsage=keyCertSign -keyout root.key -out root.pem 2> /dev/null
    openssl req -x509 $key -subj /CN=far -CA root.pem -CAkey root.key -addext basicConstraints=CA:FALSE \
        -addext "subjectAltName=DNS:${names// /,DNS:}" -keyout far.key -out far.pem 2> /dev/null
    ssh-keygen -qt ed25519 -N '' -f host_key && git init -q --bare -b main shared.git && touch requests keys && chmod 666 keys
    ip link set lo up && ip netns add far && ip link add here type veth peer name there netns far
    ip -n far link set there up && ip link set here up
    for net in 192.0.2 10.9.0 169.254.9; do ip addr add $net.1/24 dev here && ip -n far addr add $net.10/24 dev there; done
    sshd="ip netns exec far /usr/sbin/sshd -f /dev/null -h $PWD/host_key -o StrictModes=no -o AuthorizedKeysFile=$PWD/keys"
    $sshd -o 'ForceCommand=git-shell -c "$SSH_ORIGINAL_COMMAND"' && $sshd -p 2222
    ip netns exec far python3 -c "$2" &
    cat"#;

/// Notes every request, and answers with the headers that it got, a few bytes at a time. It also serves `/shared.git`, to
/// whoever has `GIT_LOGIN`.
const SERVER: &str = r#"
import http.server, os, socket, ssl, subprocess, threading
def note(line):
    with open("requests", "a") as requests: print(line, file=requests)
class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers["Transfer-Encoding"] and (chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]): sent += chunk
        login = self.headers.get("Authorization", self.headers.get("X-Key", "-"))
        note(f"{self.command} {self.headers['Host']}{self.path} {login}")
        if self.path.startswith("/shared.git/") and login == "Basic ZGV2OkdnNS1wYXNzd29yZC0yMjA=": return self.serve_git(sent)
        is_refused = self.path.startswith("/shared.git/") or self.path.startswith("/private/") and login == "-"
        self.send_response(401 if is_refused else 302 if self.path.startswith("/to/") else 200)
        self.send_header("WWW-Authenticate", 'Basic realm="private"')
        self.send_header("Location", "http://" + self.path[4:])
        self.send_header("X-Seen", login)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        body = f"hello {login}\n".encode()
        for at in range(0, len(body), 3): self.wfile.write(b"%x\r\n%s\r\n" % (len(body[at:at + 3]), body[at:at + 3]))
        self.wfile.write(b"0\r\n\r\n")
    def serve_git(self, sent):
        path, _, query = self.path.partition("?")
        env = {"GIT_PROJECT_ROOT": os.getcwd(), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "dev", "PATH_INFO": path, "QUERY_STRING": query}
        env |= {"REQUEST_METHOD": self.command, "CONTENT_TYPE": self.headers["Content-Type"] or "", "PATH": os.environ["PATH"]}
        answer = subprocess.run(["git", "http-backend"], env=env, input=sent, capture_output=True).stdout
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n" % len(answer.partition(b"\r\n\r\n")[2]) + answer)
    do_POST = do_PUT = do_DELETE = do_GET
    def log_message(self, *_): pass
class Server(http.server.ThreadingHTTPServer):
    def server_bind(self): self.socket.bind(self.server_address)
    def handle_error(self, *_): pass
servers = [Server(("", port), Echo) for port in (80, 443, 8080)]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("far.pem", "far.key")
servers[1].socket = tls.wrap_socket(servers[1].socket, server_side=True)
for server in servers: threading.Thread(target=server.serve_forever).start()
names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("", 53))
print("ready", flush=True)
while True: note(f"UDP {names.recv(512)}")
"#;

pub(crate) struct World {
    holder: Child,
    folder: tempfile::TempDir,
}

impl World {
    /// From now on the machine's commands run in this world, and trust its certificates.
    #[expect(clippy::disallowed_methods, reason = "tests drive the binary from outside")]
    pub(crate) fn around(machine: &Machine) -> Option<Self> {
        let folder = tempfile::tempdir_in("/var/tmp").or_else(|_| tempfile::tempdir()).unwrap();
        std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
        let mut command = Command::new("unshare");
        command
            .args(["--net", "--mount", "--pid", "--fork", "bash", "-c", SET_UP, "world"])
            .arg(folder.path())
            .arg(SERVER);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut world = Self { holder: command.spawn().unwrap(), folder };
        if BufReader::new(world.holder.stdout.take().unwrap()).lines().next().is_none() {
            lacks("network namespaces, which take root, iproute2, openssl and sshd");
            return None;
        }
        machine.joins.set(Some(world.holder.id()));
        let root = world.path("root.pem").display().to_string();
        machine.variables.borrow_mut().extend(["SSL_CERT_FILE", "CURL_CA_BUNDLE"].map(|name| (name, root.clone())));
        Some(world)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// What has reached the far machine since this was last called.
    pub(crate) fn requests(&self) -> Vec<String> {
        let requests = std::fs::read_to_string(self.path("requests")).unwrap();
        std::fs::write(self.path("requests"), "").unwrap();
        requests.lines().map(str::to_owned).collect()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.holder.wait().unwrap();
    }
}
