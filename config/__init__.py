"""Typed settings and policy."""

from tokenpace.config.errors import ConfigError, TokenpaceError
from tokenpace.config.load import config_path, load_settings, parse_settings
from tokenpace.config.models import ModelSettings
from tokenpace.config.settings import Settings

__all__ = [
    "ConfigError",
    "ModelSettings",
    "Settings",
    "TokenpaceError",
    "config_path",
    "load_settings",
    "parse_settings",
]
