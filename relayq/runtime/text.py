"""A language model's tokenizer, chat template and special tokens, which its module carries."""

from __future__ import annotations

import base64
import lzma
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from relayq.errors import RelayqError

# It holds the place of the user's text while the template is filled in.
_PLACE = "\ue000relayq\ue000"


@dataclass(frozen=True)
class TextSettings:
    """`tokenizer_file` is compressed. A decoder that follows an encoder is first given the `start` tokens.

    `context` is the number of positions that the model was trained for, or 0 if that is not known.
    """

    tokenizer_file: str = ""
    chat_template: str = ""
    special_tokens: dict[str, str] = field(default_factory=dict)
    start: tuple[int, ...] = ()
    stops: tuple[int, ...] = ()
    context: int = 0

    @staticmethod
    def compressed(tokenizer_file: bytes) -> str:
        return base64.b64encode(lzma.compress(tokenizer_file, preset=2)).decode()

    @cached_property
    def tokenizer(self) -> Any:
        if not self.tokenizer_file:
            raise RelayqError(
                "Text needs the model's tokenizer. Put its tokenizer.json beside the ONNX file, and compile."
            )
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise RelayqError("Text needs the `tokenizers` library. Install relayq's extra `text`.") from None
        content = lzma.decompress(base64.b64decode(self.tokenizer_file))
        try:
            tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        except ValueError as error:
            raise RelayqError(f"The model's tokenizer.json cannot be read: {error}.") from None

    def tokens(self, text: str) -> list[int]:
        """With whatever the tokenizer adds to a text, such as a first token."""
        return list(self.tokenizer.encode(text).ids)

    def chat_tokens(self, message: str) -> list[int]:
        """One message from the user, and the start of the answer.

        No part of it is read as a special token.
        """
        literal = self.plain_tokens(message, encode_special_tokens=True)
        if literal == self.plain_tokens(message):
            return self.plain_tokens(self._chat(message))
        before, _, after = self._chat(_PLACE).partition(_PLACE)
        return [*self.plain_tokens(before), *literal, *self.plain_tokens(after)]

    def plain_tokens(self, text: str, **options: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, **options).ids)

    def _chat(self, message: str) -> str:
        """A template comes with a model from anywhere, so it runs in a sandbox."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(reason: str) -> NoReturn:
            raise TemplateError(reason)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return environment.from_string(self.chat_template).render(
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                raise_exception=refuse,
                strftime_now=datetime.now().strftime,
                **self.special_tokens,
            )
        except TemplateError as error:
            raise RelayqError(
                f"The model's chat template failed: {error}. Pass --raw to go without it."
            ) from None
