"""Runs luacheck on each Lua operation as Redis gets it: inside the frame, and after the libraries that it names."""

import re
import subprocess
import sys
from pathlib import Path

from tokenpace.limiter.store.scripts import pieces

LUACHECK = ["luacheck", "-", "--formatter", "plain", "--codes", "--std", "lua51", "--max-line-length", "120"]
REDIS_GLOBALS = ["--read-globals", "ARGV", "redis", "cjson", "cmsgpack", "struct"]


def problems(operation: Path) -> set[str]:
    linked = list(pieces([operation]))
    origins = [(piece.path, number) for piece in linked for number in range(1, piece.text.count("\n") + 1)]
    source = "".join(piece.text for piece in linked)
    checked = subprocess.run([*LUACHECK, *REDIS_GLOBALS], input=source, capture_output=True, text=True, check=False)
    if checked.stderr:
        sys.exit(checked.stderr)
    found = set()
    for at, code, message in re.findall(r"^stdin:(\d+):\d+: \((\w+)\) (.*)", checked.stdout, re.M):
        path, number = origins[int(at) - 1]
        # An operation need not use all that the frame and the top level of its libraries offer.
        is_offered = path != operation and source.splitlines()[int(at) - 1].startswith(("local ", "STEPS"))
        if (
            path is not None
            and not (is_offered and code.startswith("W2"))
            and not (path.stem == "chain" and code in ("W231", "W241", "W311"))
        ):
            found.add(f"{path}:{number}: {code} {message}")
    return found


def main(folders: list[Path]) -> None:
    operations = [
        path
        for folder in folders
        for path in folder.glob("**/lua/**/*.lua")
        if path.stem != "chain" and path.parent.name != "lib"
    ]
    if found := sorted({problem for operation in operations for problem in problems(operation)}):
        sys.exit("\n".join(found))
    print(f"{len(operations)} Lua operations checked")


if __name__ == "__main__":
    main([Path(folder) for folder in sys.argv[1:]])
