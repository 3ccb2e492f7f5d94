"""The files that Hugging Face's exporters leave beside a language model."""

import json
from pathlib import Path
from typing import Any

from relayq.errors import RelayqError
from relayq.runtime.text import TextSettings

_CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "n_positions")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def text_settings(model_folder: Path, is_decoder: bool) -> TextSettings:
    """Each file may be missing. On the hub, they lie in the folder above one that is named `onnx`."""
    folders = [
        model_folder,
        *([model_folder.resolve().parent] if model_folder.resolve().name == "onnx" else []),
    ]

    def content(name: str) -> bytes:
        return next((path.read_bytes() for folder in folders if (path := folder / name).is_file()), b"")

    def fields(name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(content(name) or "{}"))
        except (ValueError, TypeError):
            raise RelayqError(
                f"The {name} beside the model is not a JSON object. Mend or remove it."
            ) from None

    tokenizer_file = TextSettings.compressed(file) if (file := content("tokenizer.json")) else ""
    if not is_decoder:
        return TextSettings(tokenizer_file)
    model, tokenizer = fields("config.json"), fields("tokenizer_config.json")
    tokens = model | fields("generation_config.json")
    template = (
        content("chat_template.jinja").decode("utf-8-sig", "replace") or tokenizer.get("chat_template") or ""
    )
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), "")
    specials = {name: tokenizer[name] for name in _SPECIAL_TOKENS if tokenizer.get(name)}
    # With relative positions, the length of training is no limit.
    context = next((model[key] for key in _CONTEXT_KEYS if model.get(key)), 0)
    return TextSettings(
        tokenizer_file=tokenizer_file,
        chat_template=template.replace("\r\n", "\n"),
        special_tokens={name: x["content"] if isinstance(x, dict) else x for name, x in specials.items()},
        start=_numbers(tokens.get("decoder_start_token_id")),
        stops=_numbers(tokens.get("eos_token_id")),
        context=0 if "relative_attention_num_buckets" in model else int(context),
    )


def _numbers(value: Any) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, list) else () if value is None else (value,)
