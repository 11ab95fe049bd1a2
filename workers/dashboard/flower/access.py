"""Who may reach Flower, which can stop workers and spend money."""

from contextlib import suppress
from ipaddress import ip_address

from tokenpace.config import ConfigError


def check_logins(logins: list[str]) -> None:
    if not all(all(login.partition(":")) and login.isascii() for login in logins):
        raise ConfigError("--basic-auth and FLOWER_BASIC_AUTH take USER:PASSWORD in ASCII, with commas between several")


def is_nobodys_name(host: str) -> bool:
    """Whether nobody can own this host name.

    Whoever owns a domain can point it at loopback, and pass their page off as Flower's.
    """
    with suppress(ValueError):
        return bool(ip_address(host.strip("[]")))
    return host == "localhost" or host.endswith(".localhost")


def require_loopback(address: str) -> None:
    try:
        is_loopback = address == "localhost" or ip_address(address).is_loopback
    except ValueError:
        is_loopback = False
    if not is_loopback:
        raise ConfigError(
            f"Flower would listen on {address or 'every interface'} with no login. Add --basic-auth USER:PASSWORD, "
            "or --behind-loopback in a container whose port is published only on the host's loopback."
        )
