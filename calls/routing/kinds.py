"""Kinds of call, which are slowed, paused and routed apart."""

from typing import NamedTuple


class CallKind(NamedTuple):
    """What sets a call apart from ordinary ones, in ways that the provider can refuse while it serves the rest."""

    # Such as "google_search, flex". None for an ordinary call.
    name: str | None = None
    has_tools: bool = False
    # The digest of a key that is not the deployment's. Such a call draws on another account's quota.
    account: str | None = None
    # Credentials that a caller gave in code share the project's quota, but may be refused by themselves.
    has_own_credentials: bool = False

    def of_account(self, account: str | None, credentials: str | None) -> "CallKind":
        """The kind, once it is known whose key or credentials the call has."""
        words = [self.name, account and f"own key {account}", credentials and f"own credentials {credentials}"]
        return CallKind(", ".join(filter(None, words)) or None, self.has_tools, account, credentials is not None)
