"""An agent on the official A2A SDK, which repeats what it is sent. It prints its port.

Usage: a2a_agent.py streaming | polled | listening
"""

import asyncio
import json
import socket
import sys

import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from google.protobuf.json_format import MessageToDict
from starlette.applications import Starlette


class Repeater(AgentExecutor):
    async def execute(self, context, queue):
        task = context.current_task or new_task_from_user_message(context.message)
        await queue.enqueue_event(task)
        updater, text = TaskUpdater(queue, task.id, task.context_id), context.get_user_input()
        await updater.start_work()
        if sys.argv[1] == "listening":
            print(json.dumps(text), flush=True)
        await asyncio.sleep(900 if "for ever" in text else 0.1)
        login = context.call_context.state["headers"].get("authorization")
        heard = {"text": text, "login": login, "metadata": MessageToDict(context.message.metadata)}
        await updater.add_artifact([new_text_part(json.dumps(heard))])
        await updater.complete()

    async def cancel(self, context, queue):
        print("cancelled", flush=True)
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
card = AgentCard(
    name="Translator",
    description="Translates documents between languages.",
    version="1",
    supported_interfaces=[AgentInterface(url=f"http://localhost:{port}/rpc", protocol_binding="JSONRPC", protocol_version="1.0")],
    capabilities=AgentCapabilities(streaming=sys.argv[1] == "streaming"),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[AgentSkill(id="translate", name="Translate", description="Malay and English", tags=["language"])],
)
handler = DefaultRequestHandler(Repeater(), InMemoryTaskStore(), card)
application = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")])
print(port, flush=True)
uvicorn.Server(uvicorn.Config(application, log_level="critical")).run([listener])
