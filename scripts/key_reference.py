"""Writes docs/keys.md: each key's type from the schema, with its default and meaning from base.yml."""

import functools
import re
import types
import typing
from pathlib import Path

from maxmoe.config.parsing.fields import show_limit
from maxmoe.config.schema import Config
from maxmoe.config.sources import BASE

PAGE = Path(__file__).resolve().parents[1] / "docs/keys.md"
HEADING = """# Keys

`scripts/key_reference.py` writes this page from the schema and `configs/base.yml`. A preset replaces the defaults of
the model's keys. The meaning of a boolean says what holds when it is true. A number past its limit is refused. So is a
step of more than 268,435,456 tokens for each device.
"""


def type_name(annotation: typing.Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return ", ".join(f"`{value}`" if value else "empty" for value in arguments)
    if origin in (typing.Annotated, typing.Union, types.UnionType):
        if origin is not typing.Annotated and typing.get_origin(arguments[-1]) is typing.Literal:
            return " or ".join(map(type_name, arguments))
        return type_name(arguments[0]) + (" or None" if type(None) in arguments else "")
    names = {tuple: "list", dict: "mapping", bool: "boolean", int: "integer", float: "number", str: "text"}
    return names[origin or annotation]


def limit_of(key: str) -> float | None:
    """Finds the largest number that a key takes, in the JSON schema of its section."""

    def maxima(schema: typing.Any) -> list[float]:
        own = [schema[name] for name in ("maximum", "exclusiveMaximum", "le") if name in schema]
        inner = [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]
        return own + [limit for part in inner for limit in maxima(part)]

    return (
        min(maxima(_schema(Config.section_of_key()[key])[key]), default=None)
        if key in Config.section_of_key()
        else None
    )


@functools.cache
def _schema(section: str) -> dict[str, typing.Any]:
    return Config.sections()[section].model_json_schema()["properties"]


def page() -> str:
    lines, above = [HEADING], []
    for line in BASE.read_text().splitlines():
        if title := re.fullmatch(r"# ---- (.*) -+", line):
            lines.append(f"\n## {title[1]}\n\n| Key | Type | Default | Limit | Meaning |\n|---|---|---|---|---|\n")
            above = []
        elif line.startswith("#"):
            above.append(line[2:])
        elif entry := re.fullmatch(r"(\w+): ?(.*?)(?: +# (.*))?", line):
            key, default, meaning = entry.groups("")
            kind = type_name(Config.field(key).annotation) if key in Config.section_of_key() else "boolean"
            meaning = re.sub(r"([*<])", r"\\\1", " ".join([*above, meaning]).strip())
            shown = f"`{default}`" if default else "in `base.yml`"
            limit = "" if limit_of(key) is None else show_limit(limit_of(key))
            lines.append(f"| `{key}` | {kind} | {shown} | {limit} | {meaning} |\n")
            above = []
    return "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
