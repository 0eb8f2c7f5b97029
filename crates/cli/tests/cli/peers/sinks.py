"""Takes OTLP, read by OpenTelemetry's own message classes, and rows for PostgREST. It notes each in the file CALLS.

Usage: sinks.py PEM. Unless that is empty, it is the key and certificate to serve TLS with.
"""

import base64
import json
import os
import ssl
import sys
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


COLUMNS = {"tool_name", "agent_id", "input_hash", "result_code", "duration_ms", "session_id", "verdict"}
FUSSY_ANSWERS = [
    (429, {"message": "slow down"}),
    (200, {"partialSuccess": {"rejectedSpans": "1", "errorMessage": "too old"}}),
    (400, {"message": "no such dataset"}),
]


class Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.startswith("/stuck"):
            time.sleep(600)
        assert self.headers["content-type"] == "application/json"
        is_trace = self.path.endswith("/v1/traces")
        if not is_trace and (unknown := body[0].keys() - COLUMNS):
            problem = f"Could not find the '{unknown.pop()}' column of 'arifosmcp_tool_calls' in the schema cache"
            return self.answer(400, {"code": "PGRST204", "message": problem})
        assert is_trace or all(row["session_id"] and row["verdict"] for row in body)
        noted = {"path": self.path, "login": self.headers["authorization"], "time": time.time()}
        with open(os.environ["CALLS"], "a") as calls:
            calls.writelines(json.dumps(noted | item) + "\n" for item in (spans(body) if is_trace else body))
        self.answer(*(FUSSY_ANSWERS.pop(0) if self.path.startswith("/fussy") and FUSSY_ANSWERS else (200, {})))

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("retry-after", "3")
        self.send_header("content-length", str(len(json.dumps(body))))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Sink)
if sys.argv[1]:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(sys.argv[1])
    server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
