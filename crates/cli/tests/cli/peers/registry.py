"""A registry for npm, Python and cargo that has one package, `inner`, and needs the token in its argument."""

import base64
import hashlib
import http.server
import io
import json
import sys
import tarfile
import zipfile

TOKEN = sys.argv[1]
LOGINS = {TOKEN, f"Bearer {TOKEN}", "Basic " + base64.b64encode(f"user:{TOKEN}".encode()).decode()}


def tarball(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def wheel():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("inner.py", "")
        archive.writestr("inner-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: inner\nVersion: 1.0\n")
        archive.writestr("inner-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("inner-1.0.dist-info/RECORD", "")
    return packed.getvalue()


def pages(url):
    package = {"name": "inner", "version": "1.0.0"}
    module = tarball({"package/package.json": json.dumps(package)})
    dist = {"tarball": f"{url}/npm/inner.tgz", "shasum": hashlib.sha1(module).hexdigest()}
    manifest = "[package]\nname = 'inner'\nversion = '1.0.0'\nedition = '2021'"
    crate = tarball({"inner-1.0.0/Cargo.toml": manifest, "inner-1.0.0/src/lib.rs": "pub const ANSWER: u8 = 1;"})
    entry = {"name": "inner", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    return {
        "/npm/inner": {"name": "inner", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": package | {"dist": dist}}},
        "/npm/inner.tgz": module,
        "/simple/inner/": b'<!DOCTYPE html><a href="/simple/inner-1.0-py3-none-any.whl">inner-1.0-py3-none-any.whl</a>',
        "/simple/inner-1.0-py3-none-any.whl": wheel(),
        "/cargo/config.json": {"dl": f"{url}/cargo/files", "auth-required": True},
        "/cargo/in/ne/inner": entry,
        "/cargo/files/inner/1.0.0/download": crate,
    }


class Registry(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status = 401 if self.headers.get("Authorization") not in LOGINS else 200 if self.path in PAGES else 404
        page = PAGES[self.path] if status == 200 else b""
        body = page if isinstance(page, bytes) else json.dumps(page).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if self.path.endswith("/") else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry)
PAGES = pages(f"http://127.0.0.1:{server.server_port}")
print(server.server_port, flush=True)
server.serve_forever()
