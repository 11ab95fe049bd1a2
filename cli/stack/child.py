"""Runs a tokenpace command for a parent process, and shuts it down warm when its input closes.

The input closes however the parent ends, even by kill -9.
"""

import os
import select
import shutil
import signal
import sys
import threading


def _end_with_parent(settings_folder: str) -> None:
    os.read(0, 1)
    _mute_lost_output()
    shutil.rmtree(settings_folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)


def _mute_lost_output() -> None:
    """Ignore errors in writing to a closed output.

    Celery prints as it starts to shut down, and a closed terminal or pipe would turn that into a crash.
    """
    outputs = select.poll()
    for output in (1, 2):
        outputs.register(output, select.POLLERR | select.POLLHUP)
    for output, _ in outputs.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=[sys.argv.pop(1)], daemon=True).start()

    from tokenpace.cli.main import main

    main()
