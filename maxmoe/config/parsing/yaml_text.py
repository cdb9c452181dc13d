"""Reads and writes YAML. Reading keeps to fixed limits and leaves every scalar as text, for its key's type to parse."""

import json
import math
from typing import Any, NamedTuple

import yaml

from maxmoe.io.errors import InputError

MAX_BYTES = 1 << 20
MAX_LEVELS = 32
MAX_NODES = 100_000

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Quoted(str):
    """Text that is written in quotes, so that "None" means those four letters."""


class Plain(str):
    """Text that is written without quotes, and so may stand for a number, a boolean or None."""


class Entry(NamedTuple):
    """The value of a key in a file, and the line that it is on."""

    value: Any
    line: int


def parse_file(content: bytes, source: str) -> dict[str, Entry]:
    """Reads the keys of a config file, each with its value and line."""
    if len(content) > MAX_BYTES:
        raise InputError(f"{source} is larger than 1 MiB, the limit for a config file.")
    try:
        text = content.decode(json.detect_encoding(content))  # YAML tells its encodings apart as JSON does.
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    root = _compose(text, source)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{source} must hold lines of the form `key: value`.")
    values = _Expander(source).value(root)
    lines = {key.value: _line(key) for key, _ in root.value}
    return {key: Entry(value, lines.get(key, _line(root))) for key, value in values.items()}


def parse_value(text: str, source: str) -> Any:
    """Reads one value, such as a list on the command line. An error names it as `source`."""
    root = _compose(str(text), source)  # The parser takes no subclass of str, such as Quoted.
    return "" if root is None else _Expander(source).value(root)


def _line(node: Any) -> int:
    return node.start_mark.line + 1


def _check_limits(source: str, line: int, nodes: int, levels: int) -> None:
    if nodes > MAX_NODES:
        raise InputError(f"{source} holds more than {MAX_NODES:,} values, counting what aliases repeat.")
    if levels > MAX_LEVELS:
        raise InputError(f"{source}, line {line}: nested more than {MAX_LEVELS} levels deep.")


def _compose(text: str, source: str) -> yaml.Node | None:
    try:
        nodes = levels = 0
        # The composer recurses in C, so a file that is nested too deeply must not reach it.
        for event in yaml.parse(text, Loader=_Loader):
            nodes += isinstance(event, yaml.NodeEvent)
            levels += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            _check_limits(source, _line(event), nodes, levels)
        documents = [node for node in yaml.compose_all(text, Loader=_Loader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "nesting depth" in str(error.problem):  # The scanner looks ahead, and may reach its own limit first.
            raise InputError(f"{source}{where}: nested more than {MAX_LEVELS} levels deep.") from None
        hint = " It holds no-break spaces, as text pasted from a web page does." if "\xa0" in text else ""
        raise InputError(f"{source}{where}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise InputError(f"{source}, line {_line(documents[1])}: a second YAML document. Remove the `---` before it.")
    return documents[0] if documents else None


class _Expander:
    """Turns nodes into lists, dicts and text. It counts them as it goes, since aliases can repeat a node endlessly."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._nodes = 0

    def value(self, node: Any, level: int = 0) -> Any:
        self._nodes += 1
        _check_limits(self._source, _line(node), self._nodes, level)
        if isinstance(node, yaml.ScalarNode):
            return Quoted(node.value) if node.style else Plain(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, level + 1) for item in node.value]
        mapping: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{self._source}, line {_line(key)}: a key must be plain text.")
            if key.value in lines:
                raise InputError(
                    f"{self._source}: {key.value} is set twice, on lines {lines[key.value]} and {_line(key)}."
                )
            lines[key.value] = _line(key)
            value = self.value(child, level + 1)
            if key.value == "<<" and isinstance(value, dict):
                mapping = value | mapping
            else:
                mapping[key.value] = value
        return mapping


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"'))
_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))


def dump(document: Any) -> str:
    """Writes YAML in the given order. `Quoted` text is put in quotes, and a tuple stays on one line."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
