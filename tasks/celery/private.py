"""The only use of Celery's private names: how an `AsyncResult` reads and keeps its task's record.

Celery has no public hook for either. tests/celery/test_contracts.py checks these names on every supported version.
"""

from typing import Any

from celery.result import AsyncResult

from tokenpace.tasks.broker.results import Meta


class HookedResult(AsyncResult):  # type: ignore[misc]
    """An `AsyncResult` whose subclass sees each record before it is believed."""

    def checked(self, meta: Meta) -> Meta:
        """The final record to keep, in place of the one that is stored."""
        return meta

    def instead_of_pending(self) -> Meta | None:
        """A final record for a task that has none stored, if it will never get one."""
        return None

    def _set_cache(self, meta: Meta) -> Meta:
        return dict(super()._set_cache(self.checked(meta)))

    def _get_task_meta(self) -> Meta:
        meta: Meta = super()._get_task_meta()
        if meta["status"] == "PENDING" and (final := self.instead_of_pending()):
            return keep_record(self, final)
        return meta


def keep_record(result: Any, meta: Meta) -> Meta:
    """Give a result its task's final record, as Celery's own backends do, and return it as it is kept."""
    return dict(result._maybe_set_cache(meta))


def kept_record(result: Any) -> Meta | None:
    """The final record that a result has been given, with no look at Redis."""
    meta: Meta | None = result._cache
    return meta
