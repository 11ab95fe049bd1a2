"""Credits, plans and limits: what the ledger enforces."""

from tokenpace.config.fields import Section


class Policy(Section):
    """The ledger's part of the configuration."""
