"""The types that keys have, and the base of every section."""

import contextlib
import math
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from maxmoe.config import values
from maxmoe.config.file_types import FILE_TYPES
from maxmoe.config.support import BACKENDS


def _positive_or_unset(value: float) -> float:
    if value != -1 and value <= 0:
        raise ValueError("expected a positive number, or -1")
    return value


def fixed_range(calibration: str) -> tuple[float, float] | None:
    """The bounds of "fixed,LOW,HIGH", or None for "absmax"."""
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


Calibration = Annotated[str, AfterValidator(_calibration)]
HeadLayout = Literal["HEAD_DIM_MINOR", "SEQ_MINOR"]
Positive = Annotated[int, Field(gt=0)]
Count = Annotated[int, Field(ge=0)]
PositiveOrUnset = Annotated[int, AfterValidator(_positive_or_unset)]
Factor = Annotated[float, AfterValidator(_positive_or_unset)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
PositiveReal = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
FloatType = Literal["bfloat16", "float32"]
Placement = Literal["remat", "device", "offload"]
Names = tuple[str, ...]
if TYPE_CHECKING:  # A type checker cannot read a Literal from a table.
    BackendName = str
    FileTypeName = str
else:
    BackendName, FileTypeName = Literal["auto", *BACKENDS], Literal["", *FILE_TYPES]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @field_validator("*", mode="before")
    @classmethod
    def _prepare(cls, value: Any, info: ValidationInfo) -> Any:
        return values.prepare(value, cls.model_fields[str(info.field_name)].annotation)
