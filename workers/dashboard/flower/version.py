"""What differs between the versions of Flower that tokenpace runs in."""

import os

import flower
from flower.utils import strtobool
from tornado.options import options

# Flower 2.2 has new templates, a search index and buttons that send an XSRF token. Earlier versions get tokenpace's
# own pages, and keep their lists and buttons as they are.
HAS_NEW_PAGES: bool = flower.VERSION >= (2, 2)


def has_login() -> bool:
    return bool(options.basic_auth or options.auth)


def is_api_open() -> bool:
    return bool(strtobool(os.environ.get("FLOWER_UNAUTHENTICATED_API") or "false"))


def is_read_only() -> bool:
    return bool(getattr(options, "read_only", False))
