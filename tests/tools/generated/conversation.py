"""A conversation through the client that openapi-python-client generates. It prints the answer.

python conversation.py URL TOKEN
"""

import json
import sys
from io import BytesIO
from typing import TypeVar

from dsh_client import AuthenticatedClient, models
from dsh_client.api.default import (
    session_configure,
    session_create,
    session_delete,
    session_export,
    session_get,
    session_history,
    session_import,
    session_prompt,
    session_stats,
    session_tool_result,
)
from dsh_client.types import File
from websockets.sync.client import connect

Reply = TypeVar("Reply")

url, token = sys.argv[1:]
client = AuthenticatedClient(url, token)


def success(reply: Reply | models.ErrorResponse | None) -> Reply:
    assert reply is not None and not isinstance(reply, models.ErrorResponse), reply
    return reply


def text(
    words: str,
) -> list[models.ContentPartText | models.ContentPartImage | models.ContentPartFile]:
    return [models.ContentPartText(text=words, type_=models.ContentPartTextType.TEXT)]


def create() -> str:
    parameters = models.ToolSpecParameters.from_dict({"type": "object", "properties": {}})
    settings = models.Create(tools=[models.ToolSpec(name="clock", parameters=parameters)])
    created = session_create.sync(client=client, body=models.SessionCreateBody(settings))
    session_id = success(created).result.value.session_id
    change = models.Configure(session_id, system="Be brief.")
    success(session_configure.sync(client=client, body=models.SessionConfigureBody(change)))
    return session_id


def prompt(session_id: str) -> None:
    payload = models.Prompt(session_id=session_id, content=text("What time is it?"))
    success(session_prompt.sync(client=client, body=models.SessionPromptBody(payload)))


def answer_calls(frame: models.MuxFrameSessionWaiting) -> None:
    for call in frame.waiting.calls:
        payload = models.ToolResult(
            session_id=frame.session_id, call_id=call.call_id, content=text("12:00")
        )
        success(session_tool_result.sync(client=client, body=models.SessionToolResultBody(payload)))


def take_turn(session_id: str) -> None:
    subscribe = models.ClientMessageSubscribe(
        session_id=session_id, type_=models.ClientMessageSubscribeType.SUBSCRIBE
    )
    with connect(f"{url.replace('http', 'ws', 1)}/api/events.mux?token={token}") as socket:
        socket.send(json.dumps(subscribe.to_dict()))
        for message in socket:
            frame = json.loads(message)
            match frame["type"]:
                case "session/subscribed":
                    prompt(models.MuxFrameSessionSubscribed.from_dict(frame).session_id)
                case "session/waiting":
                    answer_calls(models.MuxFrameSessionWaiting.from_dict(frame))
                case "assistant/stream":
                    models.MuxFrameAssistantStream.from_dict(frame)
                case "session/event":
                    event = models.MuxFrameSessionEvent.from_dict(frame).event
                    assert not isinstance(event, models.UnknownEvent), event
                    if isinstance(event, models.TurnEndEvent):
                        return


def move_out_and_back(session_id: str) -> None:
    exported = success(session_export.sync(client=client, session_id=[session_id]))
    deletion = models.SessionDeleteBody(models.Delete(session_id))
    success(session_delete.sync(client=client, body=deletion))
    gone = session_get.sync(client=client, body=models.SessionGetBody(models.Get(session_id)))
    assert isinstance(gone, models.ErrorResponse)
    assert gone.result.error.code == models.ErrorCode.SESSION_NOT_FOUND

    imported = session_import.sync(client=client, body=File(BytesIO(exported.payload.read())))
    assert success(imported).result.value.sessions[0].status == models.ImportStatus.IMPORTED


def print_answer(session_id: str) -> None:
    about = models.SessionStatsBody(models.SessionStats(session_id))
    assert success(session_stats.sync(client=client, body=about)).result.value.steps == 2

    page = models.SessionHistoryBody(models.History(session_id))
    for item in success(session_history.sync(client=client, body=page)).result.value.events:
        if not isinstance(item.event, models.AssistantMessageEvent):
            continue
        assert isinstance(item.event.data.message, models.Message)
        for block in item.event.data.message.content:
            if isinstance(block, models.BlockText):
                print(block.text)


if __name__ == "__main__":
    session = create()
    take_turn(session)
    move_out_and_back(session)
    print_answer(session)
