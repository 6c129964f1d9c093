"""Lists of messages, and a checkpoint's chat template, which makes one a prompt."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .errors import BadArgument, explain

_ROLES = {"system", "developer", "user", "assistant", "tool"}
_END = "\ue001"  # of private use, so in no template


def is_conversation(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(message, Mapping) for message in item)


def text_of(message: Mapping[str, Any]) -> str:
    content: Any = message.get("content") or ""
    return "".join(part["text"] for part in content) if _are_texts(content) else str(content)


def as_messages(item: Any) -> list[dict[str, Any]]:
    """A plain text is a user's one message. Each message's content becomes one text."""
    messages = [{"role": "user", "content": item}] if isinstance(item, str) else item
    return [{**message, "content": text_of(message)} for message in messages]


def check_messages(messages: Sequence[Mapping[str, Any]], name: str) -> None:
    for message in messages:
        content = message.get("content")
        has_content = isinstance(content, str) or message.get("tool_calls") or _are_texts(content)
        if not (isinstance(message.get("role"), str) and has_content):
            raise BadArgument(f"A message needs a role and a text as content, and {name} has {message!r:.100}.")


def check_roles(messages: Sequence[Mapping[str, Any]], prompt: str, name: str) -> None:
    """Many templates pass over a message whose role they do not know."""
    for message in messages:
        if message["role"] not in _ROLES and text_of(message).strip() not in prompt:
            raise BadArgument(
                f"The chat template drops the message of {name} that has the role {message['role']!r:.40}. "
                "The usual roles are system, user and assistant."
            )


def _are_texts(parts: Any) -> bool:
    return is_conversation(parts) and all(isinstance(part.get("text"), str) for part in parts)


class ChatTemplate:
    """It renders as `apply_chat_template` does. A template is a program from the Hub, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # transformers' own tag marks the assistant's words for training, and renders what is inside it.
        source = re.sub(r"(?<={%)([-+]?\s*)(end)?generation(?=\s*[-+]?%})", r"\1\2with", source)
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        names = {"raise_exception": _refuse, "strftime_now": time.strftime, "tools": None, "documents": None}
        self._template = sandbox.from_string(source, {**special_tokens, **names})

    def prompt(self, item: Any) -> str:
        """It asks for the assistant's answer, or for the rest of one that has begun."""
        if not isinstance(item, str):
            check_messages(item, "this input")
        messages = [{key: value for key, value in each.items() if value is not None} for each in as_messages(item)]
        if messages[-1]["role"] != "assistant":
            prompt = self._render(messages, add_generation_prompt=True)
        else:
            messages[-1]["content"] += f"{_END} "
            prompt, found, rest = self._render(messages, add_generation_prompt=False).rpartition(_END)
            if not found:
                raise BadArgument("The chat template drops the assistant's last message, so it cannot be continued.")
            prompt = prompt if rest.startswith(" ") else prompt.rstrip()  # as the template trims each message
        check_roles(messages, prompt, "this input")
        return prompt

    def _render(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        try:  # by way of JSON, so that the template is handed no object with methods of its own
            plain = json.loads(json.dumps(messages))
            return self._template.render(messages=plain, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a template may raise anything
            raise BadArgument(f"The chat template fails on this input ({explain(error)}).") from error


def _refuse(reason: str) -> NoReturn:
    raise BadArgument(reason)
