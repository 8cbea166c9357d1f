"""Prompts, streams the answer, answers a tool call, and survives a dropped socket.

pip install httpx websockets
python client.py http://127.0.0.1:3090 TOKEN "What time is it?"
"""

import json
import sys
import time
from typing import Any

import httpx
from websockets import ConnectionClosed
from websockets.sync.client import connect


class Conversation:
    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self.headers = {"authorization": f"Bearer {token}"}
        tools = [{"name": "clock", "description": "Gives the current time."}]
        self.id: str = self.call("session.create", tools=tools)["sessionId"]
        self.after_seq = -1
        # The text of the current attempt, so far.
        self.text = ""
        # An attempt may fail, and a pipe cannot be told to disregard it. Only a terminal streams.
        self.is_live = sys.stdout.isatty()

    def call(self, method: str, **payload: object) -> Any:
        body = {"payload": payload}
        response = httpx.post(f"{self.url}/api/{method}", headers=self.headers, json=body)
        result = response.json()["result"]
        # After a reconnect, a call may have been answered already.
        if not result["ok"] and result["error"]["code"] != "call-not-waiting":
            sys.exit(result["error"]["message"])
        return result.get("value")

    def ask(self, prompt: str) -> None:
        self.call("session.prompt", sessionId=self.id, content=[{"type": "text", "text": prompt}])
        while True:
            try:
                return self.follow()
            except (ConnectionClosed, OSError):
                time.sleep(0.2)

    def follow(self) -> None:
        """Returns when the turn ends."""
        url = self.url.replace("http", "ws", 1) + "/api/events.mux"
        with connect(url, additional_headers=self.headers, max_size=None) as socket:
            subscribe = {"type": "subscribe", "sessionId": self.id, "afterSeq": self.after_seq}
            socket.send(json.dumps(subscribe))
            while not self.take(json.loads(socket.recv())):
                pass

    def take(self, frame: dict[str, Any]) -> bool:
        if "activeAttempt" in frame:
            self.catch_up(frame["activeAttempt"]["stream"])
        chunk = frame.get("frame", {}).get("chunk", {})
        if chunk.get("type") == "text-delta":
            self.add(chunk["text"])
        for call in frame.get("waiting", {}).get("calls", []):
            if call["needs"] == "result":
                now = [{"type": "text", "text": time.strftime("%Y-%m-%dT%H:%M:%S%z")}]
                self.call(
                    "session.toolResult", sessionId=self.id, callId=call["callId"], content=now
                )
        if event := frame.get("event"):
            self.after_seq = event["seq"]
            if "stream" in event["data"]:
                self.catch_up(event["data"]["stream"])
                self.end_attempt(is_answer=event["type"] == "assistant/message")
            if event["type"] == "turn/end":
                print(f"\n[{event['data']['reason']['kind']}]")
                return True
        return False

    def catch_up(self, stream: list[dict[str, Any]]) -> None:
        """Adds what is new in a snapshot, or in an attempt's final event."""
        runs = (record["texts"] for record in stream if record["type"] == "text-chunks")
        self.add("".join(text for run in runs for text in run)[len(self.text) :])

    def add(self, text: str) -> None:
        self.text += text
        if self.is_live:
            print(text, end="", flush=True)

    def end_attempt(self, is_answer: bool) -> None:
        if is_answer and not self.is_live:
            print(self.text, end="", flush=True)
        if not is_answer and self.is_live and self.text:
            print("\n[dropped: that attempt failed]")
        self.text = ""


if __name__ == "__main__":
    url, token, prompt = sys.argv[1:]
    Conversation(url, token).ask(prompt)
