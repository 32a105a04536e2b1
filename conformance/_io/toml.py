"""Reading the TOML files that people write, with errors that name the key."""

from pathlib import Path
from typing import TypeVar

import msgspec
import msgspec.inspect

from conformance._core.errors import CannotJudge
from conformance._core.text import one_line, suggest
from conformance._io.files import read_document

T = TypeVar("T")


def read_toml(path: Path, schema: type[T], supported: int) -> T:
    document = read_document(path, supported, "Correct the file.", toml=True)
    return convert_table(str(path), document, schema)


def convert_table(path: str, document: object, schema: type[T]) -> T:
    _reject_unknown_keys(path, document, msgspec.inspect.type_info(schema), "")
    try:
        return msgspec.convert(document, schema)
    except msgspec.ValidationError as error:
        raise CannotJudge(f"{path}: {str(error).replace('`$.', '`')}.") from None


def _reject_unknown_keys(path: str, value: object, info: msgspec.inspect.Type, at: str) -> None:
    if isinstance(value, list) and isinstance(info, msgspec.inspect.CollectionType):
        for item in value:
            _reject_unknown_keys(path, item, info.item_type, at)
    elif isinstance(value, dict) and isinstance(info, msgspec.inspect.StructType):
        fields = {field.encode_name: field.type for field in info.fields}
        for key, item in value.items():
            if key not in fields:
                hint = suggest(key, list(fields))
                raise CannotJudge(f"{path}: unknown key `{at}{one_line(key)}`. {hint}")
            _reject_unknown_keys(path, item, fields[key], f"{at}{key}.")
