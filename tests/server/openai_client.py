"""Takes the `openai` client through a whole tool loop with the demo model, streamed and not.

usage: openai_client.py BINARY [SERVER FLAG...]
"""

import json
from typing import Any

import openai
from launch import demo_cases, server_from_arguments
from openai.types.chat import ChatCompletion

# The demo model is surest of the definitions that it was trained on.
TOOLS = next(case["request"]["tools"] for case in demo_cases() if case["kind"] == "weather")


def complete(client: openai.OpenAI, messages: list[Any], stream: bool) -> ChatCompletion:
    model = client.models.list().data[0].id
    request: dict[str, Any] = {"model": model, "messages": messages, "tools": TOOLS, "temperature": 0}
    if not stream:
        return client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


def tool_loop(client: openai.OpenAI, stream: bool) -> None:
    messages: list[Any] = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = complete(client, messages, stream)
    choice = reply.choices[0]
    assert choice.finish_reason == "tool_calls" and reply.usage and reply.usage.completion_tokens > 0, reply
    [call] = choice.message.tool_calls or []
    assert call.type == "function", call
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"location": "Paris"}), call

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is sunny."}]
    choice = complete(client, messages, stream).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("stop", "The tool says: It is sunny."), choice


def main() -> None:
    with server_from_arguments() as url:
        no_proxy = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=no_proxy)
        for stream in (False, True):
            tool_loop(client, stream)
            print(f"the tool loop is complete with stream={stream}")


if __name__ == "__main__":
    main()
