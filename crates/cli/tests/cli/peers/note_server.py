"""An MCP server whose one tool returns the text of the project's `note`. While there is a `note.fails`, that is its error."""

import json
import sys
from pathlib import Path

for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    results = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}},
        "tools/list": {"tools": [{"name": "get_note", "description": "Gets the note", "inputSchema": {"type": "object", "properties": {}}}]},
        "tools/call": {"content": [{"type": "text", "text": Path(sys.argv[1]).read_text()}], "isError": Path(sys.argv[1] + ".fails").exists()},
    }
    result = results.get(request["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
