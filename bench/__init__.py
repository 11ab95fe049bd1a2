"""Benchmarks, and the process harness that the tests share with them.

Importing this package first keeps the SDK away from real credentials, proxies and the metadata server.
"""

import os

for _name in list(os.environ):
    if _name.upper().startswith(("GOOGLE_", "GEMINI_", "TOKENPACE_", "CELERY_")) or _name.upper().endswith("_PROXY"):
        del os.environ[_name]
os.environ.update(NO_GCE_CHECK="true", GEMINI_API_KEY="dummy-api-key")
