"""Takes OTLP, read by OpenTelemetry's own message classes, and rows for PostgREST. It notes each in the file CALLS."""

import base64
import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
)


def spans(body):
    # OTLP's JSON has ids in hexadecimal, where Protobuf's own has Base64.
    for span in body["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        span.update({key: base64.b64encode(bytes.fromhex(span[key])).decode() for key in ("traceId", "spanId")})
    for span in ParseDict(body, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans:
        assert (len(span.trace_id), len(span.span_id)) == (16, 8) and 0 < span.start_time_unix_nano <= span.end_time_unix_nano
        values = {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in span.attributes}
        yield {"name": span.name, "status": span.status.code, **values}


class Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.startswith("/stuck"):
            time.sleep(600)
        items = spans(body) if self.path.endswith("/v1/traces") else body
        with open(os.environ["CALLS"], "a") as calls:
            calls.writelines(json.dumps({"path": self.path, "login": self.headers["authorization"], **item}) + "\n" for item in items)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Sink)
print(server.server_port, flush=True)
server.serve_forever()
