"""Text and chats to token ids. A special token's spelling inside a text is never that token."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ..errors import UserError
from .catalog import read_vocabulary

Messages = Sequence[Mapping[str, Any]]
Span = tuple[int, int]

# An answer ends with the end token, so any server stops there. A role with no token is named in a user's turn.
CHAT_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.role == 'assistant' -%}
    <|assistant|>{% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
  {%- elif message.role in ('system', 'user', 'tool') -%}
    <|{{ message.role }}|>{{ message.content }}<|end|>
  {%- else -%}
    <|user|>{{ message.role }}: {{ message.content }}<|end|>
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}<|assistant|>{%- endif -%}
"""

_PLACEHOLDER = "\U0010ffff"  # a noncharacter
_PRIVATE_USE = range(0x100000, 0x10FFFE)


class ChatRefused(UserError):
    """The chat template raises an error on this chat, or leaves out a part of it."""


class Encoder:
    """The reference encoder of a tokenizer folder. `default_template` serves if the folder has no chat template."""

    def __init__(self, folder: Path | str, default_template: str | None = None) -> None:
        self.folder, self._default_template = Path(folder), default_template
        self.vocabulary = read_vocabulary(self.folder)
        self.definition = (self.folder / "tokenizer.json").read_text(encoding="utf-8")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True  # that is: as text
        return tokenizer

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, without begin and end tokens."""
        return [result.ids for result in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False))

    @property
    def has_chat_template(self) -> bool:
        settings = json.loads((self.folder / "tokenizer_config.json").read_bytes())
        return bool(settings.get("chat_template")) or (self.folder / "chat_template.jinja").is_file()

    def chat(self, messages: Messages, prompt: bool = False, tools: Any = None) -> list[int]:
        """The ids that `apply_chat_template` gives. With `prompt`, they end by opening the assistant's turn."""
        (messages, tools), restore = self._hide_specials([messages, tools])
        return self._encode_rendered(self._render(messages, tools, prompt), restore)[0]

    def chat_with_mask(self, messages: Messages, tools: Any = None) -> tuple[list[int], list[int]]:
        """The ids, and a loss mask that is 1 on each answer, its tool calls and the token that ends it.

        An answer with `weight: 0` is left at 0. Raises ChatRefused if the template drops a turn or a tool call.
        """
        (messages, tools), restore = self._hide_specials([messages, tools])
        rendered = self._render(messages, tools)
        learnt, given = bytearray(len(rendered)), bytearray(len(rendered))
        for at, turn in enumerate(messages):
            start, stop = self._turn_span(messages, tools, at, rendered)
            if turn["role"] == "assistant" and turn.get("weight") != 0:
                stop += self._ending_length(rendered[stop:])
                learnt[start:stop] = b"\1" * (stop - start)
            else:
                given[start:stop] = b"\1" * (stop - start)
        ids, offsets = self._encode_rendered(rendered, restore)
        return ids, [int(1 in learnt[start:stop] and 1 not in given[start:stop]) for start, stop in offsets]

    @property
    def end_of_turn_id(self) -> int | None:
        """The special token with which the chat template ends an answer."""
        marker = self.special_tokens.search(self._answer_ending)
        return self.tokenizer.token_to_id(marker[0]) if marker else None

    def _turn_span(self, messages: Messages, tools: Any, at: int, rendered: str) -> Span:
        """The characters that a turn contributes: those that change when it is replaced by a placeholder.

        Rendering the chat up to the turn would not do, since templates treat the last turn differently.
        """
        turn = messages[at]
        without_calls = {key: value for key, value in turn.items() if key != "tool_calls"}

        def rendered_with(other: Mapping[str, Any]) -> str:
            return self._render([*messages[:at], other, *messages[at + 1 :]], tools)

        if turn.get("tool_calls") and rendered_with(without_calls) == rendered:
            raise ChatRefused(f"The chat template in {self.folder} leaves out tool calls.")
        marked = rendered_with(without_calls | {"content": _PLACEHOLDER})
        if marked == rendered and turn["role"] != "system":
            raise ChatRefused(f"The chat template in {self.folder} leaves out a turn of role '{turn['role']}'.")
        start = _shared_length(rendered, marked)
        return start, len(rendered) - _shared_length(rendered[start:][::-1], marked[start:][::-1])

    def _ending_length(self, following: str) -> int:
        """How much of the text after an answer ends it: up to its first special token."""
        ending = following[: _shared_length(following, self._answer_ending)]
        marker = self.special_tokens.search(ending)
        return marker.end() if marker else len(ending)

    @cached_property
    def _answer_ending(self) -> str:
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
        return self._render(probe, None).rpartition(_PLACEHOLDER)[2]

    def _hide_specials(self, value: Any) -> tuple[Any, dict[int, str]]:
        """Swaps the first character of each special token spelt in `value` for an unused one.

        Returns the new value and the table that translates back. Lengths stay, and so offsets do.
        """
        present, swaps = json.dumps(value, ensure_ascii=False, default=str), dict[str, str]()
        unused = (chr(point) for point in _PRIVATE_USE if chr(point) not in present)

        def swap(match: re.Match[str]) -> str:
            if match[0][0] not in swaps:
                swaps[match[0][0]] = next(unused)
            return swaps[match[0][0]] + match[0][1:]

        hidden = map_strings(value, lambda text: self.special_tokens.sub(swap, text))
        return hidden, {ord(stand_in): original for original, stand_in in swaps.items()}

    def _encode_rendered(self, rendered: str, restore: dict[int, str]) -> tuple[list[int], list[Span]]:
        """The ids, and the characters that each one covers."""
        if not restore:
            encoding = self._with_specials.encode(rendered, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        ids: list[int] = []
        offsets: list[Span] = []
        position = 0
        for at, run in enumerate(self.special_tokens.split(rendered)):
            tokenizer = self._with_specials if at % 2 else self.tokenizer
            encoding = tokenizer.encode(run.translate(restore), add_special_tokens=False)
            ids += encoding.ids
            offsets += [(position + start, position + stop) for start, stop in encoding.offsets]
            position += len(run)
        return ids, offsets

    def _render(self, messages: Messages, tools: Any, prompt: bool = False) -> str:
        from jinja2 import TemplateError

        if not (self._default_template or self.has_chat_template):
            raise UserError(f"The tokenizer in {self.folder} has no chat template. Add a chat_template.jinja.")
        try:
            return str(
                self._template.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompt)
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise ChatRefused(f"The chat template in {self.folder} refuses a chat: {error}") from None

    def _load(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _with_specials(self) -> Tokenizer:
        tokenizer = self._load()
        tokenizer.post_processor = None  # it may trim spaces from the offsets
        return tokenizer

    @cached_property
    def _template(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        tokenizer = PreTrainedTokenizerFast.from_pretrained(self.folder, local_files_only=True)
        tokenizer.chat_template = tokenizer.chat_template or self._default_template
        return tokenizer

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """Matches the spelling of a special token, as its one group."""
        spellings = [token.content for token in self.tokenizer.get_added_tokens_decoder().values() if token.special]
        return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))})")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Applies `change` to every string in nested lists and mappings, apart from the keys."""
    if isinstance(value, Mapping):
        return {key: map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (texts, not paths)
