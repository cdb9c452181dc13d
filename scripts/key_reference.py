"""Writes docs/keys.md: each key's type from the schema, with its default and meaning from base.yml."""

import re
import types
import typing
from pathlib import Path

from maxmoe.config.schema import section_of_key, sections
from maxmoe.config.sources import BASE

PAGE = Path(__file__).resolve().parents[1] / "docs/keys.md"
HEADING = """# Keys

`scripts/key_reference.py` writes this page from the schema and `configs/base.yml`. A preset replaces the defaults of
the model's keys. A meaning that is left out is the name's own, or that of the key above.
"""


def type_name(annotation: typing.Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return ", ".join(f"`{value}`" if value else "empty" for value in arguments)
    if origin in (typing.Annotated, typing.Union, types.UnionType):
        return type_name(arguments[0]) + (" or None" if type(None) in arguments else "")
    return {tuple: "list", bool: "boolean", int: "integer", float: "number", str: "text"}[origin or annotation]


def page() -> str:
    lines, above = [HEADING], []
    for line in BASE.read_text().splitlines():
        if title := re.fullmatch(r"# ---- (.*) -+", line):
            lines.append(f"\n## {title[1]}\n\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n")
            above = []
        elif line.startswith("#"):
            above.append(line[2:])
        elif entry := re.fullmatch(r"(\w+): ?(.*?)(?: +# (.*))?", line):
            key, default, meaning = entry.groups("")
            kind = (
                type_name(sections()[section_of_key()[key]].model_fields[key].annotation)
                if key in section_of_key()
                else "boolean"
            )
            meaning = re.sub(r"([*<])", r"\\\1", " ".join([*above, meaning]).strip())
            lines.append(f"| `{key}` | {kind} | {f'`{default}`' if default else 'in `base.yml`'} | {meaning} |\n")
            above = []
    return "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
