"""How many slow calls one default worker holds, and in how much memory.

The worker first answers a few calls of varied sizes, so that scikit-learn is loaded. Then twenty customers queue more
calls than it can hold, and a server reads each request and never answers. A few newcomers follow, for whom the worker
keeps its last slots. The memory is the worker's peak. Gemini speaks TLS, where each connection has its own buffers.
"""

import asyncio
import datetime
import ipaddress
import multiprocessing
import resource
import socket
import ssl
import tempfile
import time
from pathlib import Path
from typing import Any

import uvloop
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from bench.fleet import MODEL, fresh_fleet, memory_mb
from bench.report import publish, table
from bench.servers import wait_for

SENTENCE = "The tide ran out far off the old bay, and the boats lay on the sand. "
QUEUED, NEWCOMERS = 10_200, 75
# The prompt's tokens, and whether the server speaks TLS.
CASES = [(600, False), (600, True), (4000, True), (15_000, True)]
ANSWER = b'{"candidates": [{"content": {"parts": [{"text": "ok"}]}, "finishReason": "STOP"}], "usageMetadata": %s}'


def certificate(folder: Path) -> Path:
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=bench")
    now, day, pem = datetime.datetime.now(datetime.UTC), datetime.timedelta(1), serialization.Encoding.PEM
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := folder / "both.pem").write_bytes(
        builder.add_extension(loopback, False).sign(key, hashes.SHA256()).public_bytes(pem) + secret
    )
    return path


def serve(listener: socket.socket, pem: Path | None, held: Any) -> None:
    """Answers a prompt that begins with "warm", and counts the others, which it keeps."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        length = int(head.partition(b"content-length:")[2].split()[0])
        if b'"warm' in await reader.readexactly(length):
            body = ANSWER % b'{"promptTokenCount": %d, "candidatesTokenCount": %d}' % (length // 4, length // 9)
            writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        else:
            held.value += 1
            await reader.read()
        writer.close()

    async def main() -> None:
        tls = pem and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if tls and pem:
            tls.load_cert_chain(pem)
        await (await asyncio.start_server(handle, sock=listener, ssl=tls or None, backlog=4096)).serve_forever()

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    uvloop.run(main())


def settled(held: Any) -> int:
    before = -1
    while before != (before := held.value):
        time.sleep(3)
    return before


def measure(tokens: int, has_tls: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        pem, held = certificate(Path(folder)), multiprocessing.Value("i", 0)
        server = multiprocessing.Process(target=serve, args=[listener, pem if has_tls else None, held], daemon=True)
        server.start()
        gemini = {"base_url": f"{'https' if has_tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"}
        with fresh_fleet({}, models={MODEL: {"tpm": 10**12, "count": "estimate"}}, gemini=gemini) as (fleet, _):
            [worker] = fleet.add_workers(1, SSL_CERT_FILE=str(pem))
            for size in range(1, 200):
                fleet.infer.delay(f"warm {SENTENCE * size}")
            wait_for(lambda: "sklearn" in Path(f"/proc/{worker.pid}/maps").read_text(), what="the refit")
            time.sleep(5)
            idle_mb, prompt = memory_mb(worker.pid), SENTENCE * (4 * tokens // len(SENTENCE))
            for number in range(QUEUED):
                fleet.infer.apply_async([prompt], {"customer": f"customer{number % 20}"}, ignore_result=True)
            backlog = settled(held)
            for number in range(NEWCOMERS):
                fleet.infer.apply_async(
                    [prompt], {"customer": f"new{number}", "lane": "interactive"}, ignore_result=True
                )
                time.sleep(0.25)
            calls, peak_mb = settled(held), memory_mb(worker.pid, "VmHWM")
        server.kill()
    figures = (f"{backlog:,}", f"{calls:,}", f"{idle_mb:.0f} MB", f"{peak_mb:.0f} MB")
    return [f"{tokens:,}", "TLS" if has_tls else "plain", *figures]


def main() -> None:
    header = ["Prompt, tokens", "Connection", "In flight from the backlog", "With newcomers", "Idle", "Peak memory"]
    publish("in-flight", table(header, [measure(*case) for case in CASES]))


if __name__ == "__main__":
    main()
