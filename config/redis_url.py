"""What `redis_url` may be."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from tokenpace.config.fields import split_url

_SENTINEL_PORT = 26379
_SENTINEL_OPTIONS = ("master_name", "sentinel_username", "sentinel_password")
_TLS_OPTIONS = re.compile(
    r"ssl_(ca_(certs|data|path)|cert_reqs|certfile|keyfile|password|check_hostname|ciphers|\w+_flags|min_version)"
)


class RedisAddress(NamedTuple):
    # As the redis package reads it. With Sentinel, its host is replaced by the primary's.
    url: str
    # For messages: it has no password.
    shown: str
    sentinels: tuple[tuple[str, int], ...] = ()
    master_name: str = ""
    sentinel_username: str | None = None
    sentinel_password: str | None = None


def parse_redis_url(url: str) -> RedisAddress:
    """Parse a `redis_url`. Raises `ValueError`, which never quotes the URL."""
    sentinels: tuple[tuple[str, int], ...] = ()
    if url.startswith("sentinel://"):
        login, hosts, rest = re.findall(r"sentinel://([^/?#]*@)?([^/?#]*)(.*)", url, re.DOTALL)[0]
        each = [split_url(f"sentinel://{host}", "sentinel") for host in hosts.split(",")]
        sentinels = tuple((str(host.hostname), host.port or _SENTINEL_PORT) for host in each)
        parts = urlsplit(f"sentinel://{login}primary{rest}")
    else:
        parts = split_url(url, "redis", "rediss", "unix", "sentinel")
        hosts = parts.netloc.rpartition("@")[2]
    if parts.scheme != "unix" and not re.fullmatch(r"/?\d*", parts.path):
        raise ValueError("may end only in a database number, as in redis://localhost:6379/0")
    options = dict(parse_qsl(parts.query))
    of_sentinel = {name: options.pop(name) for name in _SENTINEL_OPTIONS if sentinels and name in options}
    if parts.scheme == "sentinel" and "master_name" not in of_sentinel:
        raise ValueError("must name the primary, as in sentinel://one:26379,two:26379/0?master_name=main")
    has_tls = _check_options(options)
    if has_tls and parts.scheme in ("redis", "unix"):
        raise ValueError("has ssl_* options, so it must begin with rediss://")
    scheme = parts.scheme if not sentinels else "rediss" if has_tls else "redis"
    plain = f"{scheme}://{parts.netloc}{parts.path}?{urlencode(options)}"
    return RedisAddress(plain, hosts or parts.path, sentinels, **of_sentinel)


def _check_options(options: dict[str, str]) -> bool:
    """Says whether any is for TLS, and respells Celery's CERT_REQUIRED as the redis package has it."""
    for name, value in options.items():
        if not (_TLS_OPTIONS.fullmatch(name) or name == "password" or (name == "db" and value.isdecimal())):
            raise ValueError("takes only db, password and the redis package's ssl_* options after the ?")
    if "ssl_cert_reqs" in options:
        options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
        if options["ssl_cert_reqs"] not in ("required", "optional", "none"):
            raise ValueError("ssl_cert_reqs must be CERT_REQUIRED, CERT_OPTIONAL or CERT_NONE")
    return any(name.startswith("ssl_") for name in options)
