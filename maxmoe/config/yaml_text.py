"""Reads YAML within fixed limits and leaves every scalar as text, for its field's type to parse."""

import codecs
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from maxmoe.errors import InputError

MAX_BYTES = 1 << 20
MAX_LEVELS = 32
MAX_NODES = 100_000

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Quoted(str):
    """Text that was written in quotes, so that "None" means those four letters."""


@dataclass
class Node:
    value: Any
    line: int
    anchor: str | None = None
    nodes: int = 1  # With aliases expanded, as is `levels`.
    levels: int = 0
    children: list["Node"] = field(default_factory=list)


def read_mapping(path: Path) -> dict[str, Node]:
    """The keys of a config file, each with its value and line."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a config file.")
    root = parse(_decode(content, path), str(path))
    if root.value == "":
        return {}
    if not isinstance(root.value, dict):
        raise InputError(f"{path} must hold lines of the form `key: value`.")
    lines = {key.value: key.line for key in root.children[::2]}
    return {key: Node(value, lines.get(key, root.line)) for key, value in root.value.items()}


def _decode(content: bytes, path: Path) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in content[:2]:  # As YAML prescribes for UTF-16 without a byte order mark.
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def parse(text: str, source: str) -> Node:
    """Builds the tree from parser events, so that the limits hold before anything is expanded."""
    stack = [Node([], line=1)]
    anchors: dict[str, Node] = {}
    total_nodes = 0
    try:
        for event in yaml.parse(text, Loader=_Loader):
            line = event.start_mark.line + 1 if event.start_mark else 0
            if isinstance(event, yaml.CollectionEndEvent):
                node = _close(stack.pop(), source)
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise InputError(f"{source}, line {line}: *{event.anchor} names no finished anchor.")
                node = anchors[event.anchor]
                total_nodes += node.nodes
            elif isinstance(event, yaml.ScalarEvent):
                node = Node(Quoted(event.value) if event.style else event.value, line, event.anchor)
                total_nodes += 1
            elif isinstance(event, yaml.CollectionStartEvent):
                node = Node({} if isinstance(event, yaml.MappingStartEvent) else [], line, event.anchor, levels=1)
                total_nodes += 1
            else:
                continue
            if total_nodes > MAX_NODES:
                raise InputError(f"{source} holds more than {MAX_NODES:,} values, counting what aliases repeat.")
            if len(stack) - 1 + node.levels > MAX_LEVELS:
                raise InputError(f"{source}, line {line}: nested more than {MAX_LEVELS} levels deep.")
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(node)
                continue
            if node.anchor and not isinstance(event, yaml.AliasEvent):
                anchors[node.anchor] = node
            stack[-1].children.append(node)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "nesting depth" in str(error.problem):  # The scanner looks ahead, and may reach its own limit first.
            raise InputError(f"{source}{where}: nested more than {MAX_LEVELS} levels deep.") from None
        hint = " It holds no-break spaces, as text pasted from a web page does." if "\xa0" in text else ""
        raise InputError(f"{source}{where}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None
    documents = [document for document in stack[0].children if document.value != ""]
    if len(documents) > 1:
        raise InputError(f"{source}, line {documents[1].line}: a second YAML document. Remove the `---` before it.")
    return documents[0] if documents else Node("", line=1)


def _close(node: Node, source: str) -> Node:
    node.nodes += sum(child.nodes for child in node.children)
    node.levels += max((child.levels for child in node.children), default=0)
    if isinstance(node.value, list):
        node.value = [child.value for child in node.children]
        return node
    lines: dict[str, int] = {}
    for key, value in zip(node.children[::2], node.children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise InputError(f"{source}, line {key.line}: a key must be plain text.")
        if key.value in lines:
            raise InputError(f"{source}: {key.value} is set twice, on lines {lines[key.value]} and {key.line}.")
        lines[key.value] = key.line
        if key.value == "<<" and isinstance(value.value, dict):
            node.value = value.value | node.value
        else:
            node.value[key.value] = value.value
    return node
