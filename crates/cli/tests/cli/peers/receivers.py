"""Telegram's Bot API and a Standard Webhooks receiver, as they are published, on one port. It prints the port.

Usage: receivers.py WEBHOOK_SECRET

POST /control takes {"faults": {PATH_END: [STATUS, ...]}, "updates": [...], "reply": {...}}, and answers with all that
has been received. A fault of 0 drops the connection, "slow" delays every answer, and "moved" is a group that has changed.
While "down" is set, every request meets that.
"""

import base64
import hmac
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

TOKEN = "123456:not-a-real-token"
changed = threading.Condition()
state = {"down": False, "faults": {}, "updates": [], "reply": {}, "hooks": [], "messages": [], "toasts": [], "too_soon": 0}
not_before = {}
next_update = [700]


def refusal(status, description, **more):
    return status, {"ok": False, "error_code": status, "description": description, **more}


def message_problem(body):
    units = len(body["text"].encode("utf-16-le")) // 2
    buttons = [button for row in body.get("reply_markup", {}).get("inline_keyboard", []) for button in row]
    if not 1 <= units <= 4096:
        return "message is too long"
    if any(entity["offset"] + entity["length"] > units for entity in body.get("entities", [])):
        return "entity ends after the end of the text"
    if any(not 1 <= len(button["callback_data"].encode()) <= 64 for button in buttons):
        return "BUTTON_DATA_INVALID"
    return None


def bot(method, body):
    if method == "getUpdates":
        state["updates"] = [update for update in state["updates"] if update["update_id"] >= body.get("offset", 0)]
        changed.wait_for(lambda: state["updates"] or state["down"], body.get("timeout", 0))
        return 200, {"ok": True, "result": [] if state["down"] else state["updates"][: body.get("limit", 100)]}
    if method == "answerCallbackQuery" and len(body["text"]) <= 200 and body["callback_query_id"]:
        state["toasts"].append(body["text"])
        return 200, {"ok": True, "result": True}
    if method not in ("sendMessage", "editMessageText"):
        return refusal(404, "Not Found")
    if problem := message_problem(body):
        return refusal(400, f"Bad Request: {problem}")
    if method == "sendMessage":
        state["messages"].append(body)
    else:
        state["messages"][body["message_id"] - 1] = body
    number = body.get("message_id", len(state["messages"]))
    return 200, {"ok": True, "result": {"message_id": number, "date": 1, "chat": {"id": body["chat_id"], "type": "group"}}}


def hook(raw, headers):
    body = Webhook(sys.argv[1]).verify(raw, dict(headers))
    state["hooks"].append({"id": headers["webhook-id"], **body})
    reply = dict(state["reply"])
    if reply.pop("signs", False):
        key = base64.b64decode(sys.argv[1].removeprefix("whsec_"))
        signed = f"{body['holdId']}.{reply['decision']}.{reply['humanId']}".encode()
        reply["signature"] = "v1," + base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
    return 200, reply


def answer(path, raw, headers):
    end = path.rsplit("/", 1)[1]
    if end == "control":
        given = json.loads(raw)
        for update in given.pop("updates", []):
            next_update[0] += 1
            state["updates"].append({"update_id": next_update[0], **update})
        state.update(given)
        changed.notify_all()
        return 200, state
    state["too_soon"] += time.monotonic() < not_before.get(end, 0)
    faults = state["faults"].get(end)
    fault = 0 if state["down"] else faults.pop(0) if faults else None
    if fault == 429:
        not_before[end] = time.monotonic() + 2
        return refusal(429, "Too Many Requests: retry after 2", parameters={"retry_after": 2})
    if fault == "slow":
        faults.insert(0, fault)
        changed.wait_for(lambda: False, 5)
    elif fault == "moved":
        return refusal(400, "Bad Request: group chat was upgraded", parameters={"migrate_to_chat_id": -1009})
    elif fault is not None:
        return refusal(fault, "Bad Gateway")
    if end == "hook":
        return hook(raw, headers)
    return bot(end, json.loads(raw)) if path.startswith(f"/bot{TOKEN}/") else refusal(401, "Unauthorized")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers["content-length"]))
        with changed:
            status, reply = answer(self.path, raw, self.headers)
            body = json.dumps(reply).encode()
        if status:
            self.send_response(status)
            if status == 429 and self.path == "/hook":
                self.send_header("retry-after", "2")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
server.handle_error = lambda *_: None
print(server.server_port, flush=True)
server.serve_forever()
