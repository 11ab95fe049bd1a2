"""The process behind `StandIn.launch`: reads its options from one line of input, and prints its URL."""

import os
import signal
import sys
import threading

from tokenpace.standin.options import Options
from tokenpace.standin.server import serve


def _end_with_parent() -> None:
    # The input closes however the parent ends, even by kill -9.
    sys.stdin.read()
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    options = Options.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    serve(options, port=0, on_ready=lambda url: print(url, flush=True))
