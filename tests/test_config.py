import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace.config import ConfigError, load_settings
from tokenpace.config.fields import parse_duration
from tokenpace.limiter.store import Store

MINIMAL = '[models."gemini-3.5-flash-lite"]\ntpm = 1_000\n'


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "tokenpace.toml"
    path.write_bytes(text.encode(encoding))
    return load_settings(path)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (MINIMAL + "tmp = 5", ['models."gemini-3.5-flash-lite"', "'tmp'", "did you mean 'tpm'"]),
        ("[models.m]\nTPM = 5", ["'TPM'", "did you mean 'tpm'"]),
        ("[models.m]\ntpm = 0", ["models.m.tpm", "greater than 0"]),
        ("[models.m]\nrpm = 10", ["models.m.tpm", "required"]),
        ("[models.gemini-3.5-flash]\ntpm = 5", ["in quotes"]),
        ('hold_ttl = "ten minutes"\n' + MINIMAL, ["hold_ttl", '"10m"']),
        ('default_model = "gemini-3.5-flash-lit"\n' + MINIMAL, ["default_model", "did you mean"]),
        ('redis_url = "localhost:6379"', ["redis_url", "redis://"]),
        ('redis_url = "redis://127.0.0.1/abc"', ["redis_url", "database number"]),
        ('redis_url = "redis://127.0.0.1?foo=1"', ["redis_url", "options"]),
        ('[gemini]\nbase_url = "http://"', ["gemini.base_url", "address"]),
        ('prefix = "a:b"', ["prefix", "letters"]),
        ('[gemini]\nbackend = "vertex"\nproject = "p"', ["gemini", "location"]),
        ('[plans.free.entitlements.chat]\nlimit = { credit = "gold", value = 5 }', ["gold", "credit"]),
        ("[models", ["Expected"]),
    ],
)
def test_a_bad_file_names_itself_the_key_and_the_fix(tmp_path, text, parts):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, text)
    assert [part for part in [str(tmp_path / "tokenpace.toml"), *parts] if part not in str(caught.value)] == []


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert load(tmp_path, MINIMAL.replace("\n", "\r\n"), "utf-8-sig").models == load(tmp_path, MINIMAL).models
    with pytest.raises(ConfigError, match="UTF-8"):
        load(tmp_path, MINIMAL, "utf-16")


def test_the_environment_names_the_file_and_overrides_redis(tmp_path, monkeypatch):
    (tmp_path / "other.toml").write_text('redis_url = "redis://file"\n' + MINIMAL)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="tokenpace init"):
        load_settings()
    monkeypatch.setenv("TOKENPACE_CONFIG", "other.toml")
    monkeypatch.setenv("TOKENPACE_REDIS_URL", "redis://:hunter2@127.0.0.1")
    settings = load_settings()
    assert settings.redis_url == "redis://:hunter2@127.0.0.1"
    assert "hunter2" not in repr(settings)


def test_a_bad_url_is_not_quoted(tmp_path):
    with pytest.raises(ConfigError, match="percent-encode") as caught:
        load(tmp_path, 'redis_url = "redis://:hun/ter2@127.0.0.1"')
    assert "hun" not in str(caught.value).replace(str(tmp_path), "")


def test_keys_carry_the_prefix_and_the_format_version(tmp_path):
    assert Store(load(tmp_path, 'prefix = "acme"')).key("pacer", "m") == "acme:v1:pacer:m"


@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 99))
def test_durations_add_their_parts(hours, minutes, seconds):
    assert parse_duration(f"{hours}h {minutes}M{seconds}s") == hours * 3600 + minutes * 60 + seconds
