"""`generate`: text from a language model's module, a piece at a time."""

from __future__ import annotations

import logging
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.runtime.model import Model
from relayq.runtime.sampling import Sampler
from relayq.runtime.stream import Stream
from relayq.runtime.text import TextSettings

logger = logging.getLogger("relayq")


def generate(
    model: Model,
    prompt: str,
    max_tokens: int = 256,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    raw: bool = False,
    encoder: Model | None = None,
) -> Iterator[str]:
    """The answer to `prompt`, or if the model has no chat template or it is to be `raw`, what follows it.

    A model that has an `encoder` gives the prompt to that.
    """
    sampler, stream, text = Sampler(temperature, top_k, top_p, seed), model.stream(), model.text
    if not isinstance(max_tokens, numbers.Integral) or max_tokens < 1:
        raise RelayqError(f"max_tokens must be a positive integer, not {max_tokens!r}.")
    if [port.name for port in stream.outputs][:1] != ["logits"]:
        raise RelayqError("This module is no language model: it has no output `logits`.")
    if (len(stream.inputs) > 1) != bool(encoder):
        raise RelayqError(
            "This model takes no encoder."
            if encoder
            else f"This decoder needs {stream.inputs[-1].name!r}. Pass its encoder as --encoder."
        )
    tokens = text.chat_tokens(prompt) if text.chat_template and not raw else text.tokens(prompt)
    if not tokens:
        raise RelayqError("The prompt is empty.")
    encoded = _encoded(encoder, tokens, stream) if encoder else {}
    first = list(text.start) if encoder else tokens
    return _pieces(text, first, next_tokens(stream, first, encoded, sampler, text.stops, max_tokens))


def _encoded(encoder: Model, tokens: Sequence[int], stream: Stream) -> dict[str, Any]:
    if any("int" not in str(port.dtype) for port in encoder.inputs):
        raise RelayqError("This encoder takes no text. Run it yourself, and give its result to `stream()`.")
    ids = np.array([tokens])
    states = encoder(
        *((np.ones_like(ids) if "mask" in x.name else ids).astype(x.dtype) for x in encoder.inputs)
    )
    name = next(port.name for port in stream.inputs if "float" in str(port.dtype))
    return {name: states[0] if isinstance(states, tuple) else states}


def next_tokens(
    stream: Stream,
    first: Sequence[int],
    others: dict[str, Any],
    sampler: Sampler,
    stops: Sequence[int],
    most: int,
) -> Iterator[int]:
    """`others` are the stream's further inputs."""
    port = next(port for port in stream.inputs if port.name not in others)
    feeds = {port.name: np.array([first], port.dtype), **others}
    for _ in range(most):
        results = stream(**feeds)
        token = sampler((results[0] if isinstance(results, tuple) else results)[0, -1])
        if token in stops:
            return
        yield token
        if stream.length == stream.capacity:
            logger.warning(
                "The text ends here, since the model's context of %d tokens is full.", stream.capacity
            )
            return
        feeds = {port.name: np.array([[token]], port.dtype)}


def _pieces(text: TextSettings, before: Sequence[int], tokens: Iterator[int]) -> Iterator[str]:
    """A token's text can depend on the ones before it, and a character can span several."""
    decoder = text.tokenizer.decode_stream(list(before), skip_special_tokens=True)
    return filter(None, map(decoder.step, tokens))
