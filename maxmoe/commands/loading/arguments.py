"""Reads the words of a command line, and keeps a mistyped secret out of every message about them."""

import os
import re
from collections.abc import Sequence

from maxmoe.commands.loading import maxtext
from maxmoe.config.origins import Origin
from maxmoe.config.sources import HIDDEN, SECRET_KEY, Layer, Setting, read_base, without_secrets

# Also the ways in which people misspell those keys, such as --hf-token.
_NAMES_THE_SECRET = re.compile(r"-*(\w*(hf|access|auth)[\w-]*token|token|[\w-]*api[_-]?key)(?=[\s:=]|$)", re.IGNORECASE)


def hide_secrets(words: Sequence[str]) -> list[str]:
    """Replaces a token that is not written as key=value, before anything can quote the words in an error."""
    kept = []
    may_be_token = False
    for word in words:
        key, equals, value = word.partition("=")
        is_setting = bool(equals) and (
            key in read_base() or key in maxtext.all_keys() or key in maxtext.OTHER_SPELLINGS
        )
        if named := _NAMES_THE_SECRET.match(word):
            is_whole = bool(equals) and key == named[0] and value.strip()
            rest = word[named.end() :].strip(" :=")
            kept.append(word if is_whole or not rest else f"{named[0]} {HIDDEN}")
            may_be_token = not rest
        elif may_be_token and not is_setting:
            kept.append(HIDDEN)
            may_be_token = not word.strip(" :=")
        else:
            kept.append(word)
            may_be_token = False
    return kept


def split_config(words: Sequence[str]) -> tuple[str, list[str]]:
    """Gives CONFIG and the words after it. As in MaxText, a line that starts with key=value means base.yml."""
    is_left_out = re.match(r"[\w.]+=", words[0]) and not os.path.exists(words[0])
    return ("base.yml", list(words)) if is_left_out else (words[0], list(words[1:]))


def read_arguments(words: Sequence[str]) -> tuple[Layer, list[str]]:
    """Gives the settings, of which the last for a key wins, and a message for each word that is not one."""
    settings = {}
    problems = []
    for word in hide_secrets(words):
        key, equals, value = word.partition("=")
        if key and equals:
            settings[key] = Setting(value, "command line", origin=Origin.COMMAND_LINE)
        else:
            hint = f" A token is written {SECRET_KEY}=TOKEN, and a key serve_api_key=KEY." if HIDDEN in word else ""
            shown = repr(without_secrets(word))
            problems.append(f"{shown} (command line): expected key=value, with no spaces around the sign.{hint}")
    return settings, problems
