"""Conversations as tokens, with labels on the assistant's turns only."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import jinja2

from talweg.errors import InputError
from talweg.objective.batches import IGNORE_INDEX
from talweg.tasks.records import Record

Message = dict[str, Any]

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Hugging Face datasets writes a list to CSV as NumPy prints it, with no commas between the items.
_NUMPY_MESSAGES = re.compile(r"\[\{'(role|content)': ")
# From Unicode's private use area, so that it shares no prefix or suffix with real content.
_PLACEHOLDER = "\ue000"


class ChatEncoder:
    def __init__(self, tokenizer: Any, template: str | None) -> None:
        if not (template or tokenizer.chat_template):
            raise InputError(
                "The tokenizer has no chat template, so the assistant's tokens cannot be found. "
                "Pass the template that the model was trained with: --chat-template FILE."
            )
        if not tokenizer.is_fast:
            raise InputError("Chat data needs a fast tokenizer, which has a tokenizer.json.")
        self._tokenizer, self._template = tokenizer, template
        self._special_ids = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}

    def encode(self, record: Record, columns: Sequence[str]) -> dict[str, list[int]]:
        """Of a prompt and a completion, only the completion's assistant turns are scored."""
        *prompt_columns, completion_column = columns
        prompt = [m for name in prompt_columns for m in _read_messages(record, name, "user")]
        completion = _read_messages(record, completion_column, "assistant" if prompt else None)
        messages = prompt + completion
        turns = [i for i in range(len(prompt), len(messages)) if messages[i]["role"] == "assistant"]
        if not turns:
            roles = ", ".join(dict.fromkeys(message["role"] for message in completion)) or "none"
            raise InputError(f"{record.location} has no assistant turn. Its roles are: {roles}.")
        try:
            tools = _parse_if_serialized(record.values.get("tools")) or None
            return self._encode_messages(messages, turns, tools)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{record.location} does not fit the chat template: {error}") from None

    def _encode_messages(
        self, messages: list[Message], turns: list[int], tools: Any
    ) -> dict[str, list[int]]:
        text = self._render(messages, tools)
        encoding = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        token_ids, offsets = encoding["input_ids"], encoding["offset_mapping"]
        is_scored = [False] * len(token_ids)
        spans = [self._find_turn(text, messages, turn, tools) for turn in turns]
        for start, content_end, end in spans:
            for index, (left, right) in enumerate(offsets):
                if left < end and (right > start or left >= start):
                    is_scored[index] = True
                    if right > content_end and token_ids[index] in self._special_ids:
                        break
        if _GENERATION_TAG.search(self._tokenizer.get_chat_template(self._template, tools)):
            is_scored = self._apply_generation_tags(messages, turns, tools, is_scored, token_ids)
        labels = [t if flag else IGNORE_INDEX for t, flag in zip(token_ids, is_scored, strict=True)]
        return {"input_ids": token_ids, "labels": labels}

    def _render(self, messages: list[Message], tools: Any) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=self._template, tokenize=False
        )

    def _find_turn(
        self, text: str, messages: list[Message], turn: int, tools: Any
    ) -> tuple[int, int, int]:
        """Return the offsets in `text` of a turn's start, its content's end and its terminator's.

        The content is what changes when it is replaced. Comparing prefixes of the conversation
        would fail for templates that render the last turn differently from the earlier ones.
        """
        head = [*messages[:turn], {"role": "assistant", "content": _PLACEHOLDER}]
        replaced = self._render(head + messages[turn + 1 :], tools)
        start = len(_find_common_prefix(text, replaced))
        content_end = len(text) - len(_find_common_prefix(text[start:][::-1], replaced[::-1]))
        # What follows the turn both here and as the last turn is not the next turn's header.
        as_last = replaced if turn + 1 == len(messages) else self._render(head, tools)
        _, separator, tail = as_last.rpartition(_PLACEHOLDER)
        if not separator:
            raise ValueError("it does not render the assistant's content")
        terminator = _find_common_prefix(tail, text[content_end:]).rstrip()
        return start, content_end, content_end + len(terminator)

    def _apply_generation_tags(
        self,
        messages: list[Message],
        turns: list[int],
        tools: Any,
        is_scored: list[bool],
        token_ids: list[int],
    ) -> list[bool]:
        """Return the template's own mask, with any end-of-turn token that it leaves out."""
        mask = self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=self._template,
            return_dict=True,
            return_assistant_tokens_mask=True,
        )["assistant_masks"]
        # The template also marks assistant turns inside a prompt column.
        has_context = any(message["role"] == "assistant" for message in messages[: turns[0]])
        first = is_scored.index(True) if has_context else 0
        return [
            index >= first and (bool(is_marked) or (flag and token in self._special_ids))
            for index, (is_marked, flag, token) in enumerate(
                zip(mask, is_scored, token_ids, strict=True)
            )
        ]


def _find_common_prefix(left: str, right: str) -> str:
    pairs = enumerate(zip(left, right, strict=False))
    return left[: next((index for index, (a, b) in pairs if a != b), len(right))]


def is_conversation(value: Any) -> bool:
    """A completion may itself be a JSON list, so a role alone does not make a message."""
    value = _parse_if_serialized(value)
    return isinstance(value, list) and all(
        isinstance(item, dict)
        and item.keys() & {"role", "from"}
        and item.keys() & {"content", "value", "tool_calls"}
        for item in value
    )


def _parse_if_serialized(value: Any) -> Any:
    """Return the list of objects that a table holds as text, or with one array for each field."""
    if isinstance(value, dict) and all(isinstance(field, list) for field in value.values()):
        return [dict(zip(value, item, strict=True)) for item in zip_longest(*value.values())]
    if isinstance(value, list):
        return list(map(_parse_text, value))
    return _parse_text(value)


def _parse_text(value: Any) -> Any:
    """pandas writes a list to CSV as a Python literal."""
    if isinstance(value, str) and re.match(r"\s*(\[\s*)?\{", value):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value)
    return value


def _read_messages(record: Record, column: str, default_role: str | None) -> list[Message]:
    value = record.get_value(column)
    if is_conversation(value):
        return [_normalize_message(record, item) for item in _parse_if_serialized(value)]
    if default_role is None or _NUMPY_MESSAGES.match(str(value)):
        raise InputError(
            f"{record.location}: column {column!r} must be a JSON list of messages, each with "
            '"role" and "content", or with "from" and "value".'
        )
    return [{"role": default_role, "content": record.get_text(column)}]


def _normalize_message(record: Record, item: Message) -> Message:
    # A table fills a field that only some messages have with null.
    message = {key: value for key, value in item.items() if value is not None}
    role = str(message.pop("from", None) or message.get("role")).strip().lower()
    content = message.pop("value", None) or message.get("content", item.get("value"))
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "".join(str(part["text"]) for part in content)
    if content is None and "tool_calls" in message:
        content = ""
    if not isinstance(content, str):
        raise InputError(f"{record.location} has a {role} message whose content is not text.")
    return message | {"role": _ROLE_ALIASES.get(role, role), "content": content}
