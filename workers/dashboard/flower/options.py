"""Flower's options, with safe defaults, and the address that they lead to."""

from flower import command
from tornado.options import Error as OptionError
from tornado.options import define, options

from tokenpace.config import ConfigError
from tokenpace.workers.dashboard.flower import access

_DEFAULTS = {
    "max_tasks": 10_000,
    "max_workers": 1000,
    "purge_offline_workers": 3600,
    # Workers always send events, and asking them to would pile up threads while Redis is away.
    "enable_events": False,
    "task_runtime_metric_buckets": [0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 60.0, 120.0, 300.0, 600.0, 1800.0],
    "tasks_columns": "uuid,name,state,kwargs,result,received,runtime,worker",
}

# As one of Flower's options, it can be set in each of Flower's ways.
define("open_metrics", type=bool, default=False, help="serve /metrics with no login")


def configure(arguments: list[str], *, behind_loopback: bool) -> None:
    """Take options as Flower does: its variables, then its file, then `arguments`. Refuse an unsafe outcome."""
    for name, value in {**_DEFAULTS, "address": "0.0.0.0" if behind_loopback else "127.0.0.1"}.items():
        setattr(options, name, value)
    for argument in arguments:
        # The value is not repeated, as it may be a password.
        if not argument.startswith("-"):
            raise ConfigError("Flower's own options take their value after an equals sign, as in --max-tasks=50000")
        if not (argument.startswith("--") and command.is_flower_option(argument)):
            raise ConfigError(f"Flower has no option {argument.partition('=')[0]}; write its options as --NAME=VALUE")
    try:
        command.apply_env_options()
        command.apply_options("tokenpace flower", arguments)
    except (OptionError, OSError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"Flower cannot use its options or FLOWER_* variables: {error}") from None
    # An empty variable, as a compose file passes on, means no login.
    options.basic_auth = [login for login in options.basic_auth or () if login]
    options.url_prefix = (options.url_prefix or "").strip("/")
    access.check_logins(options.basic_auth)
    if min(options.max_tasks, options.max_workers) < 1:
        raise ConfigError("--max-tasks and --max-workers must be at least 1, or Flower's memory has no bound")
    if not (options.basic_auth or options.auth or behind_loopback):
        access.require_loopback(options.address)


def page_url(port: int) -> str:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.address, options.address)
    path = "/".join(filter(None, [options.url_prefix, "tokenpace"]))
    return f"{'https' if options.certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}/{path}"
