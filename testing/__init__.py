"""A pytest plugin for one's own app: `pytest -p tokenpace.testing` gives the `tokenpace` fixture."""

from contextlib import ExitStack

import pytest

from tokenpace.config import TokenpaceError
from tokenpace.testing.sandbox import Sandbox

__all__ = ["Sandbox", "tokenpace"]

_SANDBOX = pytest.StashKey[Sandbox]()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any of the app is imported, since a module may make its `Client` as it loads."""
    stack = ExitStack()
    early_config.add_cleanup(stack.close)
    try:
        early_config.stash[_SANDBOX] = stack.enter_context(Sandbox.open())
    except TokenpaceError as error:
        raise pytest.UsageError(f"tokenpace.testing: {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    if _SANDBOX not in config.stash:
        raise pytest.UsageError(
            'tokenpace.testing must load before your app does: put addopts = "-p tokenpace.testing" in pytest\'s '
            "settings, in place of pytest_plugins"
        )


@pytest.fixture
def tokenpace(pytestconfig: pytest.Config) -> Sandbox:
    """An empty Redis and a stand-in with nothing scripted, under the project's own models and plans."""
    sandbox = pytestconfig.stash[_SANDBOX]
    sandbox.reset()
    return sandbox
