"""The types that keys have, and the base of every section."""

import contextlib
import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from maxmoe.config.parsing import values
from maxmoe.config.parsing.conditions import Applies
from maxmoe.config.tables.file_types import FILE_TYPES
from maxmoe.config.tables.gmm_backends import BACKENDS
from maxmoe.config.tables.mixers import MIXERS


def _positive_or_unset(value: float) -> float:
    if value != -1 and value <= 0:
        raise ValueError("expected a positive number, or -1")
    return value


def fixed_range(calibration: str) -> tuple[float, float] | None:
    """Gives the bounds of "fixed,LOW,HIGH", or None for "absmax"."""
    if calibration == "absmax":
        return None
    with contextlib.suppress(ValueError):
        method, low, high = calibration.split(",")
        if method == "fixed" and -math.inf < float(low) <= 0 < float(high) < math.inf:
            return float(low), float(high)
    raise ValueError("expected absmax, or fixed,LOW,HIGH with 0 in the range, such as fixed,-224,224")


def _calibration(text: str) -> str:
    fixed_range(text)
    return text


def _mixer_name(name: str) -> str:
    """The table is read at each validation, since a program may have added to it."""
    if name.strip("'\"") not in MIXERS:
        raise ValueError(f"expected {' or '.join(map(repr, MIXERS))}")
    return name.strip("'\"")


class _HashableDict(dict[str, Any]):
    """A mapping of JSON values that can be hashed, as every part of a frozen config must."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


def at_most(limit: float) -> Any:
    return Field(le=limit)


_LARGEST_FLOAT32 = 3e38
INT32 = at_most(2**31 - 1)  # For a number that reaches the devices, or Kubernetes.

Calibration = Annotated[str, AfterValidator(_calibration)]
HeadLayout = Literal["HEAD_DIM_MINOR", "SEQ_MINOR"]
MixerName = Annotated[str, AfterValidator(_mixer_name)]
# Every number has a limit. These types have the widest, and a key that costs memory or time narrows it with `at_most`.
Positive = Annotated[int, Field(gt=0), at_most(10**18)]
Count = Annotated[int, Field(ge=0), at_most(10**18)]
PositiveOrUnset = Annotated[int, AfterValidator(_positive_or_unset), at_most(10**18)]
Real = Annotated[float, Field(ge=-_LARGEST_FLOAT32), at_most(_LARGEST_FLOAT32)]
Factor = Annotated[Real, AfterValidator(_positive_or_unset)]
PositiveReal = Annotated[float, Field(gt=0), at_most(_LARGEST_FLOAT32)]
Weight = Annotated[float, Field(ge=0), at_most(_LARGEST_FLOAT32)]
Seed = Annotated[Count, at_most(2**32 - 1)]
Seconds = Annotated[Weight, at_most(10**9)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
FloatType = Literal["bfloat16", "float32"]
ExpertFormat = Literal[
    "", "bf16", "w4a16", "nvfp4", "fp8_per_tensor", "fp8_block", "mxfp8_mxfp4", "mxfp8", "w4a8", "humming"
]
Placement = Literal["remat", "device", "offload"]
Names = tuple[str, ...]
Variables = Annotated[dict[str, JsonValue], AfterValidator(_HashableDict)]
if TYPE_CHECKING:  # A type checker cannot read a Literal from a table.
    BackendName = str
    FileTypeName = str
else:
    BackendName = Literal["auto", *BACKENDS]
    FileTypeName = Literal["", *FILE_TYPES]


class Section(BaseModel):
    """A frozen set of related keys. Each value is parsed by its type, so it may be given as text."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    applies: ClassVar[tuple[Applies, ...]] = ()  # The conditions that all keys of the section share.

    @field_validator("*", mode="before")
    @classmethod
    def _prepare(cls, value: Any, info: ValidationInfo) -> Any:
        return values.prepare(value, cls.model_fields[str(info.field_name)].annotation)


def faults_by_key(error: ValidationError) -> dict[str, str]:
    """Rewords pydantic's complaints about a section, each as the end of a sentence that starts with its key."""
    faults: dict[str, str] = {}
    for detail in error.errors():
        message = detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        if detail["type"] == "less_than_equal":
            message = f"the limit is {show_limit(detail['ctx']['le'])}"
        elif detail["type"] == "too_short":
            message = "the list must not be empty"
        elif detail["type"] == "string_pattern_mismatch":
            message = f"expected text of the form {detail['ctx']['pattern']}"
        faults.setdefault(str(detail["loc"][0]), message.rstrip("."))
    return faults


def show_limit(limit: float) -> str:
    return f"{int(limit):,}" if limit < 10**12 else f"{limit:.0e}".replace("+", "")
