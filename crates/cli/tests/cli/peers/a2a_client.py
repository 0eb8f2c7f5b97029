"""Takes the official A2A client through tasks that complete, wait for a person, are refused and are cancelled.

Usage: a2a_client.py URL KEY
"""

import asyncio
import subprocess
import sys
from pathlib import Path

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import (
    get_data_parts,
    get_text_parts,
    new_data_message,
    new_text_message,
)
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskState,
)
from a2a.utils.errors import TaskNotCancelableError, TaskNotFoundError


def aforge(*words):
    return subprocess.run(["aforge", *words], check=True, capture_output=True, text=True).stdout


def asking(what, **names):
    make = new_text_message if isinstance(what, str) else new_data_message
    return SendMessageRequest(message=make(what, role=Role.ROLE_USER, **names))


def state(status):
    return TaskState.Name(status.state).removeprefix("TASK_STATE_")


def ticket(status):
    return get_data_parts(status.message.parts)[0]["ticket_id"]


async def raises(error, work):
    try:
        await work
    except error:
        return True


async def main():
    web = httpx.AsyncClient(headers={"Authorization": f"Bearer {sys.argv[2]}"}, timeout=60)
    plain, streaming = [await create_client(sys.argv[1], ClientConfig(streaming=way, httpx_client=web)) for way in (False, True)]

    async def send(request):
        return (await anext(plain.send_message(request))).task

    outside, states = Path.home() / "notes/a.md", []
    async for event in streaming.send_message(asking("echo more >> ~/notes/a.md; echo done")):
        if event.HasField("artifact_update"):
            assert get_text_parts(event.artifact_update.artifact.parts) == ["done\n"]
            states.append("artifact")
        elif event.HasField("status_update") and state(status := event.status_update.status) != "WORKING":
            states.append(state(status))
            if state(status) == "AUTH_REQUIRED":
                assert outside.read_text() == "notes\n"
                aforge("approve", ticket(status))
    assert states == ["AUTH_REQUIRED", "artifact", "COMPLETED"] and outside.read_text() == "notes\nmore\n", states

    once = asking("echo once >> log.txt")
    assert (await send(once)).id == (await send(once)).id and Path("log.txt").read_text() == "once\n"
    read = await send(asking({"tool": "read", "arguments": {"path": "README.md", "limit": 1}}))
    assert get_text_parts((await plain.get_task(GetTaskRequest(id=read.id))).artifacts[0].parts) == ["readme\n"], read
    assert state((await send(asking("exit 3"))).status) == "FAILED"
    assert state((await send(asking("rm -rf /"))).status) == "REJECTED"

    vague = await send(asking("please tidy up all of the old files"))
    assert state(vague.status) == "INPUT_REQUIRED", vague
    assert state((await send(asking("true", task_id=vague.id, context_id=vague.context_id))).status) == "COMPLETED"

    held, twin, spare = [await send(asking("git push --force")) for _ in range(3)]
    await plain.cancel_task(CancelTaskRequest(id=spare.id))
    assert state((await send(asking("I approve", task_id=held.id))).status) == "AUTH_REQUIRED"
    async for event in streaming.subscribe(SubscribeToTaskRequest(id=held.id)):
        if event.HasField("task"):
            aforge("deny", ticket(held.status))
    assert state(event.status_update.status) == state((await plain.get_task(GetTaskRequest(id=twin.id))).status) == "REJECTED", event

    held = await send(asking("git push --force"))
    assert state((await plain.cancel_task(CancelTaskRequest(id=held.id))).status) == "CANCELED"
    assert aforge("holds", "--json") == ""
    assert await raises(TaskNotCancelableError, plain.cancel_task(CancelTaskRequest(id=held.id)))
    assert await raises(TaskNotFoundError, plain.get_task(GetTaskRequest(id="none")))
    page = await plain.list_tasks(ListTasksRequest(page_size=5))
    rest = await plain.list_tasks(ListTasksRequest(page_size=5, page_token=page.next_page_token))
    assert (page.total_size, page.tasks[0].id, len(rest.tasks), rest.next_page_token) == (10, held.id, 5, ""), page


asyncio.run(main())
