"""The settings of the built-in `judge` reward, and the limits on calls to rewards."""

import json
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from headrace.config.secrets import VARIABLE
from headrace.config.section import Section, Text


class JudgeConfig(Section):
    """`[llm.judge]`: the model that the built-in `judge` reward asks."""

    base_url: Text | None = None
    """The address of an OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: Text | None = None
    """The name of the judging model on that server."""
    api_key: Text | None = Field(None, repr=False)
    """The server's key, best given as `env-var:NAME`. If unset, no key is sent."""
    rubric: Text | None = None
    """What makes a completion good. The judge scores by it from 0 to 10, and the reward is a tenth
    of that score.
    """
    mode: Literal["grade", "rank"] = "grade"
    """With `grade`, the judge sees one completion in each request. With `rank`, it sees a whole
    group, and scores its completions against each other. Evaluations always grade.
    """
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Further fields for each request, such as `{temperature = 0}`."""

    @field_validator("base_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url := url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("should be a URL, such as http://localhost:8000/v1")
        return url

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key is None:
            return None
        if key.startswith(("env:", "${")):
            raise ValueError(f"to read it from an environment variable, write {VARIABLE}NAME")
        if not (key.strip() and key.isascii() and key.strip().isprintable()):
            raise ValueError("should be one line of ASCII characters; copy the key again")
        return key

    @field_validator("extra_body")
    @classmethod
    def _leaves_our_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(body.keys() & {"messages", "model", "stream"}):
            raise ValueError(f"Headrace sets {taken[0]} itself; remove it")
        try:
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"should hold only what JSON can: {error}") from None
        return body


class RateLimitConfig(Section):
    """`[llm.rate_limit]`: the limits and the retries for rewards that call a server."""

    per_second: float | None = Field(None, gt=0)
    """The most calls that start in a second, in the whole run. If unset, calls slow down only once
    the server answers 429.
    """
    max_concurrency: int | None = Field(None, ge=1)
    """The most calls that run at once, in the whole run. If unset, it is 64 for each worker."""
    rewards: list[Text] = Field(default_factory=list)
    """The names of the rewards that share these two limits, as in `rewards/<name>`. If empty, the
    judge and all your own functions do.
    """
    retry_s: float = Field(60, ge=0)
    """For how many seconds any reward's call is retried after a 429, a 408, a 5xx or a lost
    connection. With 0, it is not retried.
    """

    @field_validator("rewards", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
