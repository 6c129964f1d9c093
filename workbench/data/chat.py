"""From texts and lists of messages to prompts, through a checkpoint's chat template."""

from collections.abc import Mapping
from typing import Any

from workbench.errors import BadArgument, explain, wording
from workbench.models.loading import Subject
from workbench.runtime.chat import as_messages, check_messages, check_roles, text_of
from workbench.runtime.chat import is_conversation as is_conversation

TURN_OFF = "chat_template=False, or --no-chat-template"
_PLACEHOLDER = "\ue000"  # of private use, so in no template


def has_template(subject: Subject) -> bool:
    return subject.task.generates and subject.task.takes_text and bool(getattr(subject.tokenizer, "chat_template", ""))


def check_conversation(subject: Subject, number: int, messages: Any) -> None:
    if not has_template(subject):
        raise BadArgument(
            f"Input {number} is a list of messages, and {subject.name} has no chat template. Give plain texts."
        )
    check_messages(messages, f"input {number}")


def words_of(messages: Any) -> str:
    """What a person would call a conversation."""
    return " / ".join(f"{message['role']}: {text_of(message)}" for message in messages)


def prompts(subject: Subject, by_number: Mapping[int, Any], for_texts: bool) -> tuple[list[str] | None, list[str]]:
    """Each input as the model's prompt, with its special tokens; or None where the template is not used. And notes."""
    texts = [item for item in by_number.values() if not is_conversation(item)]
    if not has_template(subject):
        return None, []
    if texts and not (for_texts and all(isinstance(text, str) for text in texts)):
        if len(texts) < len(by_number):
            raise BadArgument("Some inputs are lists of messages, and others take no chat template. Give one kind.")
        return None, ["The checkpoint has a chat template, which was not applied: texts were taken as they are."]
    closing = around_a_text(subject.tokenizer)[1].strip() if texts else ""
    ready = {text for text in texts if closing and closing in text}
    found = [
        item if isinstance(item, str) and item in ready else render(subject.tokenizer, item, f"input {number + 1}")
        for number, item in by_number.items()
    ]
    notes, as_given = [], sum(text in ready for text in texts)
    if as_given < len(texts):
        notes.append(f"Each plain text is a user's message in the chat template. To turn that off, {_turn_off()}.")
    if as_given:
        notes.append(
            f"{as_given} of {len(found)} inputs were in the chat template already, and were taken as they are."
        )
    for (number, item), prompt in zip(by_number.items(), found, strict=True):
        check_roles(item if is_conversation(item) else (), prompt, f"input {number + 1}")
    return found, notes


def render(tokenizer: Any, item: Any, name: str) -> str:
    """As `pipeline()` does, it asks for the assistant's answer, or for the rest of one that has begun."""
    messages = as_messages(item)
    continues = messages[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not continues, continue_final_message=continues
        )
    except Exception as error:  # a template is a program, and may raise anything
        advice = f" To take texts as they are, {_turn_off()}." if isinstance(item, str) else ""
        raise BadArgument(f"The chat template fails on {name} ({explain(error)}).{advice}") from error


def around_a_text(tokenizer: Any) -> tuple[str, str]:
    """What the template puts before and after a user's one message."""
    before, _, after = render(tokenizer, _PLACEHOLDER, "a plain text").partition(_PLACEHOLDER)
    return before, after


def _turn_off() -> str:
    return wording(f"set {TURN_OFF}", "untick “Use the chat template”")
