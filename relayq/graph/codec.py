"""Node attributes and kernel descriptions as JSON: their form in a host's IR and in tuning logs."""

import dataclasses
import json
from typing import Any

_CLASSES: dict[str, type] = {}


def storable[T: type](cls: T) -> T:
    """Let a frozen dataclass be stored. Defaults are left out, so a new field keeps old text valid.

    Users keep that text. A class or a field that is renamed gives its first name as `stored_as`.
    """
    _CLASSES[_tag(cls)] = cls
    cls.is_storable = True  # type: ignore[attr-defined]
    return cls


def dumps(value: Any) -> str:
    return json.dumps(value, default=_encode, separators=(",", ":"))


def loads(text: str) -> Any:
    """The inverse of `dumps`, with every sequence as a tuple."""
    return _freeze(json.loads(text, object_hook=_decode))


def _tag(cls: type) -> str:
    return getattr(cls, "stored_as", cls.__name__)


def _key(field: dataclasses.Field) -> str:
    return field.metadata.get("stored_as", field.name)


def _encode(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value.item()  # a NumPy scalar
    fields = ((f, getattr(value, f.name)) for f in dataclasses.fields(value))
    return {"@": _tag(type(value)), **{_key(f): item for f, item in fields if item != f.default}}


def _decode(fields: dict[str, Any]) -> Any:
    fields = {name: _freeze(item) for name, item in fields.items()}
    if "@" not in fields:
        return fields
    cls = _CLASSES[fields.pop("@")]
    names = {_key(field): field.name for field in dataclasses.fields(cls)}
    return cls(**{names[key]: item for key, item in fields.items()})


def _freeze(value: Any) -> Any:
    return tuple(map(_freeze, value)) if isinstance(value, list) else value
