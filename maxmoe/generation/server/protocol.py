"""The bodies of OpenAI's two requests for text. Any field or value that is not here is refused."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from maxmoe.generation.engine.request import MOST_TOP_TOKENS

MOST_CHOICES = 128

_Count = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Top = Annotated[int, Field(ge=0, le=MOST_TOP_TOKENS)]


class ApiError(Exception):
    """A refusal, which the client gets in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """A null asks for nothing, whichever field it is in."""
        return {name: x for name, x in fields.items() if x is not None} if isinstance(fields, dict) else fields


class StreamOptions(_Fields):
    """What a stream has beside its text."""

    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Fields):
    """The fields that both requests have. Settings of sampling that are left out come from the config."""

    model: str = ""  # The server has one model, and its answers name that.
    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=32)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # Both -1 and 0 keep every token.
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    user: str = ""  # It labels a request for its sender, and asks for nothing.

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not JSON: {str(error)[:200]}.") from None
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = str(first["loc"][0])[:100] if first["loc"] else None
            reason = "This server does not take that field" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(f"{param or 'The body'}: {reason}.", param) from None


class CompletionBody(Body):
    """The body of /v1/completions."""

    prompt: str | list[str] | list[int] | list[list[int]]
    echo: bool = False
    logprobs: _Top | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class ResponseFormat(_Fields):
    """The engine does not constrain its output, so plain text is the only format."""

    type: Literal["text"]


class ChatBody(Body):
    """The body of /v1/chat/completions."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: str = ""
    chat_template_kwargs: dict[str, Any] = {}
    store: Literal[False] = False
