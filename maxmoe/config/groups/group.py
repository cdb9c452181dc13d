"""The base of every group of sections."""

import functools
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError
from pydantic.fields import FieldInfo

from maxmoe.config.origins import Origin
from maxmoe.config.parsing.fields import Section, faults_by_key
from maxmoe.io.errors import InputError, did_you_mean


class Group(BaseModel):
    """A frozen set of sections, which remembers who set each key."""

    model_config = ConfigDict(frozen=True)

    _origins: dict[str, Origin] = PrivateAttr(default_factory=dict)

    @classmethod
    @functools.cache
    def sections(cls) -> dict[str, type[Section]]:
        """Gives the class of each section, by the section's name."""
        return {name: cast(type[Section], field.annotation) for name, field in cls.model_fields.items()}

    @classmethod
    @functools.cache
    def section_of_key(cls) -> dict[str, str]:
        """Gives the name of each key's section, by the key."""
        return {key: name for name, section in cls.sections().items() for key in section.model_fields}

    @classmethod
    def field(cls, key: str) -> FieldInfo:
        """Gives a key's declaration, with its type, limits and conditions."""
        return cls.sections()[cls.section_of_key()[key]].model_fields[key]

    def __eq__(self, other: object) -> bool:
        """Two groups are equal if their values are, wherever those came from."""
        return isinstance(other, Group) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash(tuple(dict(self).values()))

    if not TYPE_CHECKING:  # Otherwise the type checker would accept any name.

        def __getattr__(self, key: str) -> Any:
            """Gives any key as an attribute, such as `config.steps`."""
            if key.startswith("_"):  # This is how pydantic serves a private attribute.
                return super().__getattr__(key)
            if key not in self.section_of_key():
                raise AttributeError(f"The config has no key {key}")
            return getattr(getattr(self, self.section_of_key()[key]), key)

    def origin(self, key: str) -> Origin:
        """Says who set a key."""
        return self._origins.get(key, Origin.DEFAULT)

    def with_values(self, **keys: Any) -> Self:
        """Gives a copy in which only these keys differ. It reads no file, and logs nothing.

        Each value is checked here. Their combination is checked when a command or a public function uses the copy.
        """
        return self._with(keys, Origin.PROGRAM)

    def _with(self, keys: dict[str, Any], origin: Origin) -> Self:
        known = self.section_of_key()
        problems = [f"{key}: unknown key.{did_you_mean(key, known)}" for key in keys if key not in known]
        changed = {}
        for name, section in self.sections().items():
            if of_section := {key: value for key, value in keys.items() if known.get(key) == name}:
                try:
                    changed[name] = section(**dict(getattr(self, name)) | of_section)
                except ValidationError as error:
                    problems += [f"{key} (keyword argument): {fault}." for key, fault in faults_by_key(error).items()]
        if problems:
            raise config_error(problems)
        copy = self.model_copy(update=changed)
        copy._origins = self._origins | dict.fromkeys(keys, origin)
        return copy

    def to_dict(self) -> dict[str, Any]:
        """Gives every key but the secrets, with its value as JSON would hold it."""
        return {key: value for section in self.model_dump(mode="json").values() for key, value in section.items()}


def config_error(problems: list[str]) -> InputError:
    """Gives one error that lists all of a config's problems."""
    heading = "The config has a problem:" if len(problems) == 1 else f"The config has {len(problems)} problems:"
    return InputError("\n  - ".join([heading, *problems]))
