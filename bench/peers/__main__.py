"""Pacing: tokenpace against other rate limiters, on a quota of 1M input tokens in 60 s, sliding and fixed.

Each run is two processes of 25 callers that always have a call to send, from cold, for three minutes, with a Redis of
its own and a model of its own on the stand-in. Runs go side by side in rounds. Every limiter first gets the
full quota as its limit. Later runs search for the highest limit that meets no 429, for each trace and kind of window.
That limit is fitted to these very calls, from one run each, so it flatters whoever needs it.

The peers are given exact token counts. tokenpace runs with those, and again with its own estimates from the text.
Each module in adapters/ says how its limiter is set up. A call that meets a 429 is dropped, which flatters the share
used, and keeps its caller as long as an answer would. Rounds start on a clock minute, so they span whole fixed
windows; that favours limiters that count by the minute. Fifty callers can send only about 30 calls a second, which
softens the bursts of small calls that some limiters would allow.

A 429 changes what tokenpace and LiteLLM do next, so they run against each kind of window. The others are never told
of one: they run once with no quota, and the stand-in's own meter then judges their arrival times for both kinds.
LiteLLM runs at a lower CPU priority, so that its bursts do not delay the others.

Roughness is the coefficient of variation of the tokens accepted in each 5 s. A wait runs from asking the limiter to
being let through; a call unfinished at the end counts with its time so far. Redis figures include opening connections.

The peers are installed under .venv-peers. token-throttle needs Python 3.12 or newer, on PATH or in PEERS_PYTHON.
Each round is saved under build/peers. The whole run takes about 20 minutes, on Linux.
"""

import hashlib
import shutil
from pathlib import Path

from bench import workload
from bench.peers import arena, picture, search, tables
from bench.peers.contestants import CONTESTANTS, ROOT, interpreter, version
from bench.peers.results import TPM, Round, scores
from bench.report import DOCS, data_parser, publish, trace_name

_SECONDS, _SMOKE_SECONDS = 180, 15


def play_rounds(
    count: int, calls: dict[str, list[workload.Call]], pythons: dict[str, str], seconds: float, folder: Path
) -> list[Round]:
    """Play the rounds that `folder` does not hold yet."""
    present = [contestant for contestant in CONTESTANTS if contestant.name in pythons]
    rounds: list[Round] = []
    while len(rounds) < count and (entries := search.plan(present, calls, scores(rounds))):
        number = len(rounds) + 1
        saved = folder / f"round-{number}.json"
        if not saved.exists():
            print(f"Round {number} of at most {count} is starting", flush=True)
            draft = saved.with_suffix(".part")
            draft.write_text(arena.play(entries, calls, pythons, seconds, folder).model_dump_json(), encoding="utf-8")
            draft.replace(saved)
        rounds.append(Round.model_validate_json(saved.read_bytes()))
        load = "{} runs, machine CPU {} (at most {}), longest stall {}".format(*tables.load(rounds[-1]))
        print(f"Round {number}: {load}", flush=True)
    return rounds


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(2, 20), help="more rounds find closer limits")
    parser.add_argument("--resume", action="store_true", help="keep the saved rounds; if all are there, only redraw")
    parser.add_argument("--smoke", action="store_true", help="rounds of 15 s, only to check the set-up; not published")
    args = parser.parse_args()
    seconds = _SMOKE_SECONDS if args.smoke else _SECONDS
    try:
        calls = {
            trace_name(trace): workload.take_tokens(workload.calls(trace, args.text), TPM * (_SECONDS / 60 + 1))
            for trace in args.traces
        }
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(calls) < len(args.traces):
        parser.error("two traces have the same name")
    pythons = {contestant.name: python for contestant in CONTESTANTS if (python := interpreter(contestant))}
    versions = sorted(
        {version(each, pythons[each.name]) for each in CONTESTANTS if each.requirements and each.name in pythons}
    )
    # Rounds are resumed only for the same calls and the same peers.
    folder = ROOT / "build" / "peers" / hashlib.sha256(repr((calls, versions, seconds)).encode()).hexdigest()[:12]
    if folder.exists() and not args.resume:
        shutil.rmtree(folder)
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Rounds are saved in {folder}", flush=True)
    rounds = play_rounds(args.rounds, calls, pythons, seconds, folder)
    known = scores(rounds)
    picture.draw(known, list(calls), (folder if args.smoke else DOCS / "img") / "peers.png")
    markdown = tables.markdown(rounds, known, list(calls), versions)
    print(markdown) if args.smoke else publish("peers", markdown)


if __name__ == "__main__":
    main()
