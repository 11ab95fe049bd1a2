"""What one call used."""

from typing import NamedTuple


class Usage(NamedTuple):
    """Token counts. `cached` is part of `input`; `thinking` is not part of `output`."""

    input: int = 0
    cached: int = 0
    output: int = 0
    thinking: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output + self.thinking
