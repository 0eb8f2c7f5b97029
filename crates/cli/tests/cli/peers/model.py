"""Scripted models behind the OpenAI, Anthropic, Gemini and Ollama protocols, and a SearXNG endpoint. It prints its port.

Usage: model.py SCRIPT

SCRIPT is JSON: for each model, a list of steps. A request takes the first step whose "when" is in its last message.
A step has "text", "think" and "calls"; or a "status" and "headers". Its "end" may be "break", "hang" or "endless".
It may have "pings" before it, a "reason" for its end, a "signature" for its first call, and "details" of its reasoning.
A step with "times" serves that many requests. "context" in SCRIPT is the most tokens that a request may have, at three bytes each.
A request for a summary takes no step, and is answered with the lines in it that begin with "RULE".
Each request is added to the file that CALLS names.
"""

import itertools
import json
import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

script = json.loads(sys.argv[1])
lock = threading.Lock()
ids = itertools.count()
together = threading.Barrier(2)
PAGE = b"The harbour opens at six.\n"


def halves(text):
    return [part for part in (text[: len(text) // 2], text[len(text) // 2 :]) if part]


def openai(model, step):
    def chunk(delta, reason=None):
        return {"object": "chat.completion.chunk", "model": model, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    body = [chunk({"reasoning_content": part}) for part in halves(step.get("think", ""))]
    body += [chunk({"reasoning_details": [detail]}) for detail in step.get("details", [])]
    body += [chunk({"content": part}) for part in halves(step.get("text", ""))]
    for index, (name, arguments) in enumerate(step.get("calls", [])):
        opening = {"index": index, "id": f"call{next(ids)}", "type": "function", "function": {"name": name, "arguments": ""}}
        if index == 0 and "signature" in step:
            opening["extra_content"] = {"google": {"thought_signature": step["signature"]}}
        body.append(chunk({"tool_calls": [opening]}))
        body += [chunk({"tool_calls": [{"index": index, "function": {"arguments": part}}]}) for part in halves(json.dumps(arguments))]
    usage = {"model": model, "choices": [], "usage": {"prompt_tokens": step.get("input", 1000), "completion_tokens": 100}}
    end = [chunk({}, "tool_calls" if "calls" in step else "stop"), usage]
    frames = [[f"data: {json.dumps(frame)}\n\n" for frame in frames] for frames in (body, end)]
    return frames[0], frames[1] + ["data: [DONE]\n\n"]


def anthropic(model, step):
    blocks = []
    if "think" in step:
        deltas = [{"type": "thinking_delta", "thinking": step["think"]}, {"type": "signature_delta", "signature": "signed"}]
        blocks.append(({"type": "thinking", "thinking": ""}, deltas))
    blocks += [(detail, []) for detail in step.get("details", [])]
    if "text" in step:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": part} for part in halves(step["text"])]))
    for name, arguments in step.get("calls", []):
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(json.dumps(arguments))]
        blocks.append(({"type": "tool_use", "id": f"toolu_{next(ids)}", "name": name, "input": {}}, deltas))
    cached = {"cache_read_input_tokens": step["cached"]} if "cached" in step else {}
    body = [("message_start", {"message": {"model": model, "role": "assistant", "usage": {"input_tokens": 1000, "output_tokens": 0, **cached}}})]
    for index, (block, deltas) in enumerate(blocks):
        body.append(("content_block_start", {"index": index, "content_block": block}))
        body += [("content_block_delta", {"index": index, "delta": delta}) for delta in deltas]
        body.append(("content_block_stop", {"index": index}))
    reason = step.get("reason", "tool_use" if "calls" in step else "end_turn")
    end = [("message_delta", {"delta": {"stop_reason": reason}, "usage": {"output_tokens": 100}}), ("message_stop", {})]
    return [[f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n" for kind, data in frames] for frames in (body, end)]


def ollama(model, step):
    def line(done=False, **message):
        counts = {"done_reason": "stop", "prompt_eval_count": 1000, "eval_count": 100} if done else {}
        return json.dumps({"model": model, "message": {"role": "assistant", "content": "", **message}, "done": done, **counts}) + "\n"

    body = [line(thinking=part) for part in halves(step.get("think", ""))] + [line(content=part) for part in halves(step.get("text", ""))]
    body += [line(tool_calls=[{"function": {"name": name, "arguments": arguments}}]) for name, arguments in step.get("calls", [])]
    return body, [line(done=True)]


def gemini(model, step):
    def frame(parts, **more):
        candidate = {"content": {"role": "model", "parts": parts}, **more}
        usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100, "totalTokenCount": 1100}
        return f"data: {json.dumps({'candidates': [candidate], 'usageMetadata': usage, 'modelVersion': model})}\n\n"

    parts = [{"text": step["think"], "thought": True}] if "think" in step else []
    parts += [{"text": part} for part in halves(step.get("text", ""))]
    for index, (name, arguments) in enumerate(step.get("calls", [])):
        signed = {"thoughtSignature": step["signature"]} if index == 0 and "signature" in step else {}
        parts.append({"functionCall": {"name": name, "args": arguments}, **signed})
    return [frame([part]) for part in parts], [frame([{"text": ""}], finishReason="STOP")]


def next_step(body):
    last = json.dumps(body["messages"][-1])
    if len(json.dumps([body["messages"], body.get("tools")])) > 3 * script.get("context", 10**9):
        return {"status": 400, "text": "This model's maximum context length has been exceeded."}
    if "Write a new summary" in last:
        return {"text": "SUMMARY " + " ".join(set(re.findall(r"RULE[\w ]+\.", last)))}
    steps = script.get(body["model"], [])
    step = next((step for step in steps if step.get("when", "") in last), None)
    if step is None:
        return {"status": 404, "text": "the script has no such step"}
    step["times"] = step.get("times", 1) - 1
    if step["times"] == 0:
        steps.remove(step)
    return step


def has_lone_call(messages):
    asked = [call.get("id") for message in messages for call in message.get("tool_calls", [])]
    return asked != [message.get("tool_call_id") for message in messages if message["role"] == "tool"]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def note(self, body):
        key = self.headers.get("x-api-key") or self.headers.get("authorization")
        with lock, open(os.environ["CALLS"], "a") as calls:
            print(json.dumps({"path": self.path, "key": key, "time": time.time(), **body}), file=calls)

    def do_GET(self):
        self.note({})
        self.begin(200, {})
        found = {"results": [{"title": "Harbour", "url": "https://harbour.example/hours", "content": "Opens at six."}]}
        if self.path.endswith("q=blocked"):
            found = {"results": [], "unresponsive_engines": [["google", "CAPTCHA"]]}
        self.wfile.write(json.dumps(found).encode() if self.path.startswith("/search?format=json&q=") else PAGE)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if named := re.search(r"/models/(.*):streamGenerateContent", self.path):
            body |= {"model": named[1], "messages": body["contents"]}
        self.note(body)
        protocol = gemini if named else {"completions": openai, "messages": anthropic, "chat": ollama}[self.path.split("/")[-1]]
        with lock:
            step = next_step(body)
        if protocol is openai and has_lone_call(body["messages"]):
            step = {"status": 400, "text": "each tool call must be followed by its result"}
        if "status" in step:
            self.begin(step["status"], step.get("headers", {}))
            self.wfile.write(json.dumps({"error": {"message": step.get("text", "busy")}}).encode())
            return
        if step.get("meets_another"):
            together.wait(30)
        frames, end = protocol(step.get("as", body["model"]), step)
        self.begin(200, {"content-type": "application/x-ndjson" if protocol is ollama else "text/event-stream"})
        try:
            for _ in range(step.get("pings", 0)):
                self.wfile.write(b'event: ping\ndata: {"type": "ping"}\n\n')
                time.sleep(0.3)
            for frame in itertools.cycle(frames) if step.get("end") == "endless" else frames + ([] if "end" in step else end):
                self.wfile.write(frame.encode())
            if step.get("end") == "hang":
                self.rfile.read(1)
        except OSError:
            pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
