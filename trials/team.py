"""A team's HTTPS server, which scripts/team starts in the folder that has its certificate, password and repositories."""

import base64
import hashlib
import http.client
import http.server
import json
import os
import ssl
import subprocess
from pathlib import Path

MAVEN_REPOSITORY = Path("/usr/share/maven-repo")
VERDACCIO = "127.0.0.1:4873"
LFS_PART = "/info/lfs/"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        body = self.read_body()
        host = self.headers["Host"].removesuffix(":443")
        login = "Basic " + base64.b64encode(b"dev:" + Path("password").read_bytes().strip()).decode()
        if host == "npm.team.test":
            self.pass_to_verdaccio(body)
        elif host == "github.com":
            self.serve_git("public", body)
        elif self.headers["Authorization"] != login:
            self.answer(401, b"", {"WWW-Authenticate": 'Basic realm="team"'})
        elif host == "maven.team.test":
            self.serve_maven()
        elif LFS_PART in self.path:
            self.serve_lfs(body)
        else:
            self.serve_git("git", body)

    do_POST = do_PUT = do_GET

    def read_body(self) -> bytes:
        if not self.headers["Transfer-Encoding"]:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def answer(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def pass_to_verdaccio(self, body: bytes) -> None:
        headers = {name: value for name, value in self.headers.items() if name.lower() != "transfer-encoding"}
        connection = http.client.HTTPConnection(VERDACCIO)
        connection.request(self.command, self.path, body or None, headers | {"X-Forwarded-Proto": "https"})
        reply = connection.getresponse()
        self.answer(reply.status, reply.read(), dict(reply.getheaders()))

    def serve_maven(self) -> None:
        file = MAVEN_REPOSITORY / self.path.removesuffix(".sha1").lstrip("/")
        if ".." in self.path or not file.is_file():
            self.answer(404, b"", {})
        elif self.path.endswith(".sha1"):
            self.answer(200, hashlib.sha1(file.read_bytes()).hexdigest().encode(), {})
        else:
            self.answer(200, file.read_bytes(), {})

    def serve_git(self, folder: str, body: bytes) -> None:
        path, _, query = self.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": os.path.abspath(folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "dev",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        printed = subprocess.run(["git", "http-backend"], env=variables, input=body, capture_output=True, check=False)
        head, _, content = printed.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.answer(int(headers.pop("Status", "200")[:3]), content, headers)

    def serve_lfs(self, body: bytes) -> None:
        """Serves the batch API and the basic transfers of Git LFS."""
        repository, _, rest = self.path.partition(LFS_PART)
        file = Path("git") / f"lfs-{Path(rest).name}"
        if rest == "objects/batch":
            request = json.loads(body)
            for item in request["objects"]:
                address = f"https://git.team.test{repository}{LFS_PART}objects/{item['oid']}"
                item["actions"] = {request["operation"]: {"href": address}}
            listing = json.dumps({"objects": request["objects"]}).encode()
            self.answer(200, listing, {"Content-Type": "application/vnd.git-lfs+json"})
        elif self.command == "PUT":
            file.write_bytes(body)
            self.answer(200, b"", {})
        elif file.is_file():
            self.answer(200, file.read_bytes(), {})
        else:
            self.answer(404, b"", {})


def main() -> None:
    server = http.server.ThreadingHTTPServer(("", 443), Handler)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("far.pem", "far.key")
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever()


if __name__ == "__main__":
    main()
