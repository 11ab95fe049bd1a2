"""Where a request goes, and how it gets there."""

import base64
import datetime
import ssl
import threading
import tracemalloc

import google.auth.credentials
import pytest
from google.auth.transport import mtls

from tests.estimators.test_sizing import features, mp4, pdf, wav
from tests.gemini.conftest import answer, sender
from tokenpace.config.endpoint import Endpoint
from tokenpace.gemini.batch import from_rest
from tokenpace.gemini.protocols.requests.sizing import request_features
from tokenpace.gemini.sdk import account
from tokenpace.gemini.sdk.convert import to_wire
from tokenpace.standin import StandIn
from tokenpace.tasks import InvalidRequest

PROJECT = {"backend": "vertex", "project": "p", "location": "global"}


@pytest.mark.parametrize(
    ("model", "config", "chosen", "version"),
    [
        ("m", None, None, "v1"),
        ("gemini-flash-latest", None, None, "v1beta"),
        ("m", {"cached_content": "cachedContents/a"}, None, "v1beta"),
        ("m", {"response_modalities": ["audio"]}, None, "v1beta"),
        ("m", {"speech_config": "Kore"}, "v1alpha", "v1alpha"),
        ("m", {"http_options": {"api_version": "v1alpha"}}, "v1", "v1alpha"),
    ],
)
def test_the_version_that_a_request_needs(local, provider, model, config, chosen, version):
    local(model, gemini={"api_version": chosen}).infer("hi", config=config)
    assert provider.seen[0][0] == f"/{version}/models/{model}:generateContent"


@pytest.mark.parametrize("name", ["models/m", "google/m", "publishers/google/models/m"])
def test_a_longer_name_is_the_same_model(local, name):
    assert local("m", "n").infer("hi", model=name)["model"] == "m"


def test_a_rest_response_format(local, provider):
    wanted = {"text": {"mimeType": "APPLICATION_JSON", "schema": {"type": "array"}}}
    contents, config = from_rest(
        {"contents": {"parts": {"text": "a"}}, "generationConfig": {"responseFormat": wanted}}, "m"
    )
    provider.replies = [(200, answer({"text": "{}"}))]
    result = local().infer(contents, config=config)
    assert provider.seen[0][1]["generationConfig"] == {"responseFormat": wanted}
    assert (result["parsed"], result["schema_error"]["path"]) == ({}, "$")


@pytest.mark.parametrize("extra", [{"tools": [7]}, {"generationConfig": {"maxOutputTokens": "9"}}, {"serviceTier": 1}])
def test_an_extra_body_that_cannot_be_measured_is_refused(local, provider, extra):
    with pytest.raises(InvalidRequest, match=r"extra_body|max_output_tokens"):
        local().infer("hi", config={"http_options": {"extra_body": extra}})
    assert provider.seen == []


def test_a_redirect_is_followed_with_the_whole_body(local, provider):
    data = bytes(range(256)) * 400
    provider.replies = [(307, ""), (200, answer())]
    result = local().infer({"inline_data": {"data": base64.b64encode(data).decode(), "mime_type": "image/png"}})
    (_, first), (path, second) = provider.seen
    assert (result["attempts"], path, second) == (1, "/moved/v1/models/m:generateContent", first)
    assert second["contents"][0]["parts"][0]["inlineData"]["data"] == base64.urlsafe_b64encode(data).decode()


def test_a_slow_refresh_of_credentials_ends_at_the_deadline(make_settings, provider):
    class Stuck(google.auth.credentials.Credentials):
        refreshes, may_end = 0, threading.Event()

        def refresh(self, request):
            self.refreshes += 1
            self.may_end.wait(60)
            self.token = "fresh"

    settings = make_settings(gemini=PROJECT | {"base_url": provider.url}, call_timeout="200ms")
    send, request = sender(settings, credentials := Stuck()), to_wire(settings.gemini, "m", "hi", None)
    failures = [send(request).failure for _ in range(2)]
    assert {(failure.kind, failure.cost) for failure in failures} == {("credentials", "unsent")}
    assert provider.seen == []
    credentials.may_end.set()
    assert any(send(request).failure is None for _ in range(20))
    assert (credentials.refreshes, provider.headers[0]["authorization"]) == (1, "Bearer fresh")


def test_vertex_is_shown_the_client_certificate(make_settings, provider, tmp_path, monkeypatch):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day, pem = datetime.datetime.now(datetime.UTC), datetime.timedelta(1), serialization.Encoding.PEM
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(
        key, hashes.SHA256()
    )
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := tmp_path / "both.pem").write_bytes(certificate.public_bytes(pem) + secret)
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for context in (ours, theirs):
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_cert_chain(path)
        context.load_verify_locations(path)
    monkeypatch.setattr(mtls, "get_default_ssl_context", lambda: ours)
    monkeypatch.setattr(account, "_certificate_tls", account._certificate_tls.__wrapped__)
    with type(provider)(("127.0.0.1", 0), provider.RequestHandlerClass) as server:
        server.seen, server.headers, server.replies = [], [], provider.replies
        server.socket = theirs.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        settings = make_settings(gemini={"backend": "vertex", "base_url": f"https://127.0.0.1:{server.server_port}"})
        reply = sender(settings)(to_wire(settings.gemini, "m", "hi", None))
    assert (reply.failure, len(server.seen)) == (None, 1)


def test_inline_media_is_copied_at_most_once(make_settings):
    def peak_bytes(data, mime_type):
        contents = ["Describe", {"inline_data": {"data": data, "mime_type": mime_type}}]
        tracemalloc.start()
        try:
            request_features(request := to_wire(settings.gemini, "m", contents, {"temperature": 0}), None)
            assert (
                send(request).reader.reply.prompt_tokens == send(request, count=True).reader.reply.prompt_tokens > 500
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with StandIn.launch() as standin:
        send = sender(settings := make_settings(gemini={"base_url": standin.url}))
        # The first request builds the SDK's types.
        send(to_wire(settings.gemini, "m", ["warm"], {"temperature": 0}))
        files = {
            "image/jpeg": bytes(range(256)) * 24_000,
            "image/webp": bytes(range(256)) * 24_000,
            "audio/wav": wav(750).inline_data.data,
            "video/mp4": mp4(60).inline_data.data + bytes(6_000_000),
            "application/pdf": pdf(2, attached=bytes(6_000_000)).inline_data.data,
            "text/csv": "Grüße,7\n".encode() * 600_000,
        }
        # And the first file of a kind loads its reader.
        for part in (wav(1), mp4(1), pdf(1)):
            features(part)
        for mime_type, file in files.items():
            data = base64.b64encode(file).decode()
            assert peak_bytes(data, mime_type) < (0.25 if mime_type == "image/jpeg" else 1) * len(data), mime_type


def test_calls_with_one_config_share_nothing_else():
    config = {"temperature": 0.5, "service_tier": "flex"}
    first = to_wire(Endpoint(), "m", "one", config)
    first.body["generationConfig"]["temperature"] = 2
    second, on_vertex = (to_wire(place, "m", ["two"], config) for place in (Endpoint(), Endpoint(**PROJECT)))
    turns = [{"parts": [{"text": "two"}], "role": "user"}]
    assert second.body == {"contents": turns, "generationConfig": {"temperature": 0.5}, "serviceTier": "flex"}
    assert ("serviceTier" in on_vertex.body, on_vertex.terms) == (False, second.terms)


@pytest.mark.parametrize(
    "part", [{"text": "語" * 2_000_000}, {"inline_data": {"mime_type": "image/png", "data": "YWJj" * 1_000_000}}]
)
def test_a_large_config_is_not_copied(part):
    to_wire(Endpoint(), "m", "warm", {"system_instruction": "The first request builds the SDK's types."})
    tracemalloc.start()
    try:
        to_wire(Endpoint(), "m", "hi", {"system_instruction": {"parts": [part]}})
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_config_with_bytes_from_a_stock_app_is_converted():
    part = {"inline_data": {"mime_type": "text/plain", "data": b"abc"}}
    request = to_wire(Endpoint(), "m", "hi", {"system_instruction": {"parts": [part]}})
    assert request.body["systemInstruction"]["parts"][0]["inlineData"]["data"] == "YWJj"
