"""Qdrant's REST routes in front of its official client's local engine, whose own models check each body.

Usage: qdrant.py API_KEY

It prints its port. GET /points gives every point, and GET /lose first deletes every collection.
"""

import json
import sys
import warnings
from http.server import BaseHTTPRequestHandler, HTTPServer

from qdrant_client import QdrantClient, models

warnings.simplefilter("ignore")
engine = QdrantClient(":memory:")


def answer(method, name, route, body):
    if (method, route) == ("PUT", ""):
        return engine.create_collection(name, models.CreateCollection(**body).vectors)
    if not engine.collection_exists(name):
        return None
    if (method, route) == ("PUT", "index"):
        index = models.CreateFieldIndex(**body)
        return engine.create_payload_index(name, index.field_name, index.field_schema).model_dump()
    if (method, route) == ("PUT", "points"):
        return engine.upsert(name, models.PointsList(**body).points).model_dump()
    if (method, route) == ("POST", "points/delete"):
        return engine.delete(name, models.PointIdsList(**body)).model_dump()
    if (method, route) == ("POST", "points/count"):
        return engine.count(name, models.CountRequest(**body).filter).model_dump()
    assert (method, route) == ("POST", "points/query")
    query = models.QueryRequest(**body)
    return engine.query_points(name, query.query, query_filter=query.filter, limit=query.limit, with_payload=query.with_payload).model_dump()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        names = [collection.name for collection in engine.get_collections().collections]
        while self.path == "/lose" and names:
            engine.delete_collection(names.pop())
        self.send(200, [point.model_dump() for name in names for point in engine.scroll(name, limit=100)[0]])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.headers.get("api-key") != sys.argv[1]:
            return self.send(401, {"status": {"error": "Must provide an API key"}})
        name, _, route = self.path.split("?")[0].removeprefix("/collections/").partition("/")
        result = answer(self.command, name, route, body)
        self.send(*((404, {"status": {"error": "Not found"}}) if result is None else (200, {"result": result, "status": "ok"})))

    do_PUT = do_POST


server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
