"""Typed settings, as `tokenpace.toml` spells them."""

import difflib
import time
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import quote

from pydantic import Field, PrivateAttr, field_validator, model_validator

from tokenpace.config.endpoint import Endpoint
from tokenpace.config.errors import ConfigError
from tokenpace.config.estimates import EstimateSettings
from tokenpace.config.fields import Count, NonNegative, Positive, Seconds, Section, suggest
from tokenpace.config.paths import embedded_socket
from tokenpace.config.policy import Policy
from tokenpace.config.redis_url import parse_redis_url


class Prices(Section):
    """USD per million tokens. Cached input costs as much as other input unless it has its own price."""

    input: NonNegative
    output: NonNegative
    cached: NonNegative | None = None
    # USD per thousand searches. Unset, it is the price table's.
    search: NonNegative | None = None


class Weights(Section):
    """How much of the token quota one token of each kind uses."""

    input: Positive = 1.0
    cached: NonNegative | None = None
    output: NonNegative = 0.0
    thinking: NonNegative | None = None

    def weigh(self, input: int, cached: int, output: int, thinking: int) -> int:
        """Quota used by a call. `cached` is part of `input`; `thinking` is not part of `output`."""
        return round(
            (input - cached) * self.input
            + cached * (self.input if self.cached is None else self.cached)
            + output * self.output
            + thinking * (self.output if self.thinking is None else self.thinking)
        )


class ModelSettings(Section):
    tpm: Count
    rpm: Count | None = None
    rpd: Count | None = None
    spend_per_10m: Positive | None = None
    # `tpm` and `rpm` are counted over this span.
    window: Annotated[Seconds, Field(ge=1, le=3600)] = 60.0
    # For requests that state none.
    max_output_tokens: Annotated[Count, Field(le=2**20)] | None = None
    count: Literal["auto", "estimate", "api"] = "auto"
    count_rpm: Count = 3000
    prices: Prices | None = None
    weights: Weights | None = None


class WorkerSettings(Section):
    # 4M TPM of 2,000-token calls that take 10 s keeps 333 threads calling; the rest wait their turn.
    concurrency: Annotated[Count, Field(le=10_000)] = 500
    # For the requests that a worker holds. In a container, it is lowered to fit the container's limit.
    request_memory_mb: Count = 800
    # Shorter brings a dead worker's tasks back sooner, but mistakes a stalled worker for a dead one.
    recover_after: Annotated[Seconds, Field(ge=1)] = 45.0


class Settings(Policy):
    redis_url: str | None = Field(default=None, repr=False)
    prefix: str = "tokenpace"
    default_model: str | None = None
    hold_ttl: Seconds = 600.0
    # A flex call may queue for ten minutes and a long answer stream for twenty, and a try that is cut is paid for.
    call_timeout: Seconds = 1200.0
    # Long, since the sender of a backlog may come for its first results only when the last is in.
    result_ttl: Annotated[Seconds, Field(ge=1)] = 14 * 86400.0
    # For results that have been read. It is lowered to a quarter of Redis's limit.
    result_memory_mb: Count = 256
    max_attempts: Count = 5
    # How long a task, or a kind of call, may be refused while others get through.
    give_up_after: Seconds = 900.0
    max_request_mb: Positive = 20.0
    gemini: Endpoint = Field(default_factory=Endpoint)
    models: dict[str, ModelSettings] = {}
    worker: WorkerSettings = WorkerSettings()
    estimates: EstimateSettings = EstimateSettings()

    _path: Path | None = PrivateAttr(default=None)
    _written_at: float = PrivateAttr(default_factory=time.time)

    @field_validator("redis_url")
    @classmethod
    def _redis_scheme(cls, url: str | None) -> str | None:
        if url is not None:
            parse_redis_url(url)
        return url

    @field_validator("prefix")
    @classmethod
    def _simple_prefix(cls, prefix: str) -> str:
        if not (prefix.isascii() and prefix.replace("-", "").replace("_", "").isalnum()):
            raise ValueError("use only letters, digits, - and _")
        return prefix

    @model_validator(mode="after")
    def _default_model_exists(self) -> Self:
        if self.default_model is not None and self.default_model not in self.models:
            fix = suggest(self.default_model, list(self.models))
            raise ValueError(f"default_model: {self.default_model!r} has no [models] table; {fix}")
        return self

    @model_validator(mode="after")
    def _rates_name_models(self) -> Self:
        """A misspelt name would sell that model at 1 credit a token. The ledger alone can use models with no table."""
        for name, credit in self.credits.items():
            for model in credit.rates.keys() - self.models.keys():
                if close := difflib.get_close_matches(model, self.models.keys() - credit.rates.keys(), 1, cutoff=0.95):
                    raise ValueError(
                        f"credits.{name}.rates: {model!r} has no [models] table; did you mean {close[0]!r}?"
                    )
        return self

    @property
    def path(self) -> Path | None:
        """The file that these settings came from."""
        return self._path

    @property
    def written_at(self) -> float:
        """When the file was saved. Of files that disagree on a quota, the fleet follows the newest."""
        return self._written_at

    def set_origin(self, path: Path | None, written_at: float) -> None:
        self._path, self._written_at = path, written_at

    def require_models(self) -> None:
        """The ledger can do without a model; a worker cannot."""
        if not self.models:
            raise ConfigError(f'{self.path}: models: add one with its quota, as [models."NAME"] and tpm = ...')

    @cached_property
    def redis_address(self) -> str:
        """`redis_url`, or the embedded Redis's socket."""
        return self.redis_url or f"unix://{quote(str(embedded_socket()))}"

    def weights(self, model: str) -> Weights:
        """The Developer API counts input alone; Vertex counts output and thinking too."""
        return self.models[model].weights or _BACKEND_WEIGHTS[self.gemini.backend]


_BACKEND_WEIGHTS = {"developer": Weights(), "vertex": Weights(output=1.0)}
