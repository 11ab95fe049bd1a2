"""Credits by model, members, tags and warnings."""

import io

import pytest

from tests.ledger.conftest import MODELS, events
from tokenpace.config import ConfigError
from tokenpace.limiter import BudgetExceeded, InvalidRequest, Usage
from tokenpace.limiter.ledger import HoldSize
from tokenpace.limiter.ledger.export import write_csv

CONTEXT = {"model": "m", "input": 100}


def rated(**rates):
    return {"token": {"price": 0.001, "rates": {"m": {"input": 8, "output": 32} | rates}}}


def test_rates_set_the_charge_the_revenue_and_the_next_hold_but_not_the_token_columns(make_limiter):
    limiter = make_limiter(10**6, credits=rated(cached=0.1))
    for _ in range(30):
        limiter.settle(limiter.reserve("ada", context=CONTEXT), Usage(100, 30, 40, 10))
    [row] = limiter.export()
    assert (row.used, float(row.revenue_usd)) == (30 * 2163, 30 * 2163 / 1000)
    assert (row.input_tokens, row.cached_tokens, row.output_tokens, row.thinking_tokens) == (3000, 900, 1200, 300)
    assert limiter.reserve("ada", context=CONTEXT).amount == 100 * 8 + 50 * 32
    # The hold's cost goes by its 150 tokens.
    assert limiter.spend("ada").held_usd == pytest.approx(100e-6 + 50e-5)


def test_amounts_given_in_credits_are_not_rated_again(make_limiter):
    limiter = make_limiter(10**6, credits=rated())
    for _ in range(30):
        limiter.settle(limiter.reserve("ada", context=CONTEXT), 2400)
    assert (limiter.value("ada"), limiter.reserve("ada", context=CONTEXT).amount) == (72_000, 2400)


def test_the_overshoot_bound_and_denials_are_in_credits(make_limiter):
    limiter = make_limiter(100_000, credits=rated())
    size = HoldSize(cold=200, input=100, largest=1100, largest_input=100)

    def reserve(number):
        step = limiter.ledger.reserve_step(f"h{number}", "m", size)
        return limiter.store.chain(limiter.ledger.account_step("ada", None), step)[step]

    *holds, denial = map(reserve, range(5))
    assert ([hold.amount for hold in holds], denial.needed, denial.could_overshoot) == ([4000] * 4, 4000, True)


def test_a_change_of_rates_reprices_neither_the_past_nor_an_open_call(make_limiter):
    before = make_limiter(10**6, credits=rated())
    before.settle(before.reserve("ada", context=CONTEXT), Usage(100))
    hold = before.reserve("ada", context=CONTEXT)
    after = make_limiter(10**6, credits=rated(input=1), prefix=before.settings.prefix)
    after.settle(hold, Usage(100))
    after.settle(after.reserve("ada", context=CONTEXT), Usage(100))
    assert after.value("ada") == 1700


def test_rates_under_a_misspelt_model_are_refused(make_limiter):
    credits = {"token": {"rates": {"gemini-2.5pro": {"input": 8, "output": 32}}}}
    with pytest.raises(ConfigError, match=r"did you mean 'gemini-2\.5-pro'"):
        make_limiter(credits=credits, models={"gemini-2.5-pro": MODELS["m"]})


def test_a_denial_names_its_level_and_members_are_not_customers(make_limiter):
    limiter = make_limiter(1000, limit={"per_member": 600})
    assert limiter.allow("acme", value=600, member="ada")
    with pytest.raises(BudgetExceeded, match="member 'ada' of 'acme'") as denied, limiter.call("acme", member="ada"):
        pass
    assert (denied.value.level, denied.value.limit) == ("member", 600)
    denial = limiter.check("acme", value=500, member="bo")
    assert (denial.level, denial.member, denial.limit) == ("customer", "bo", 1000)
    assert [each.customer for each in limiter.ledger.top_customers(10)] == ["acme"]
    assert [(each.member, each.used) for each in limiter.members("acme")] == [("ada", 600)]
    with pytest.raises(InvalidRequest, match="name the customer"):
        limiter.reserve(None, member="ada")


def test_tags_reach_the_event_and_the_export_groups_by_the_named_ones(make_limiter):
    limiter = make_limiter(10**6, export_tags=["feature"])
    for member, tags in [("ada", {"feature": "=chat", "request": 7}), ("bo", {"feature": "=chat"}), (None, None)]:
        with limiter.call("acme", member=member, tags=tags, context=CONTEXT) as call:
            call.record(Usage(100, 5, 20, 1))
    first = events(limiter, "meter-changed")[0].data
    assert (first["member"], first["tags"]) == ("ada", {"feature": "=chat", "request": "7"})
    assert [first[f"{kind}_tokens"] for kind in ("input", "cached", "output", "thinking")] == [100, 5, 20, 1]
    assert [row.calls for row in limiter.export()] == [3]
    rows = list(limiter.export(group_by=["feature"]))
    assert [(row.tags["feature"], row.calls) for row in rows] == [(None, 1), ("=chat", 2)]
    write_csv(rows, file := io.StringIO(), ["feature"])
    assert [line.rpartition(",")[2] for line in file.getvalue().split()] == ['"tag:feature"', '""', '"\'=chat"']
    with pytest.raises(InvalidRequest, match="not in export_tags"):
        limiter.export(group_by=["request"])


def test_a_request_id_as_an_exported_tag_makes_a_bounded_number_of_rows(make_limiter):
    limiter = make_limiter(10**6, export_tags=["request"])
    for number in range(1050):
        limiter.allow("flood", tags={"request": f"r{number}"})
    limiter.allow("quiet", tags={"request": "mine"})
    calls = {row.tags["request"]: row.calls for row in limiter.export(group_by=["request"])}
    assert (len(calls), calls["(other)"], calls["mine"]) == (1002, 50, 1)


@pytest.mark.parametrize(
    "tags",
    [["a"], {"a": None}, {"a": "x\ty"}, {1: "a"}, {f"k{n}": "v" for n in range(11)}, dict.fromkeys("abc", "é" * 200)],
)
def test_bad_tags_are_refused_and_hold_nothing(limiter, tags):
    with pytest.raises(InvalidRequest, match="tag"):
        limiter.reserve("ada", value=1, tags=tags)
    assert limiter.ledger.totals().holds == 0


def test_each_share_of_a_limit_or_a_cap_warns_once_a_period(make_limiter, clock):
    limiter = make_limiter(100, limit={"warn_at": [0.07, 0.8]}, cap={"usd": 10, "warn_at": [0.5]})
    limiter.set_cap("ada", 8, warn_at=[0.5])
    for _ in range(2):
        for value, usd in [(6, 1), (1, 1), (1, 2), (80, 1), (1, 1)]:
            assert limiter.allow("ada", value=value, overhead=usd)
        clock.advance(31 * 86400)
    stream = events(limiter)
    warnings = [(each.data["reason"], each.data["share"]) for each in stream if each.type == "meter-warning"]
    assert warnings == [("limit", 0.07), ("cap", 0.5), ("limit", 0.8), ("deployment_cap", 0.5)] * 2
    assert [each.type for each in stream[:3]] == ["meter-changed", "meter-changed", "meter-warning"]


def test_an_erasure_keeps_every_other_event_under_its_id(make_limiter):
    limiter = make_limiter(10**6)
    for number in range(1500):
        limiter.allow("ab"[number % 2])
    before = events(limiter)
    limiter.events.consumer("test").ack(before[1199])
    assert limiter.erase("a")[-2:] == (600, 150)
    limiter.events.remove("test")
    assert events(limiter) == before[1:1200:2] + before[1200:]


def test_a_first_hold_covers_what_the_stated_input_comes_to(make_limiter):
    limiter = make_limiter(10_000, credits=rated())
    assert limiter.check("ada", context={"model": "m", "input": 100_000}).needed == 800_000
    assert limiter.reserve("ada", context={"model": "m", "input": 500}).amount == 4000


def test_a_model_with_zero_rates_passes_spent_limits_but_not_a_cap(make_limiter):
    limiter = make_limiter(100, limit={"per_member": 100}, credits=rated(input=0, output=0))
    assert limiter.allow("ada", value=100, member="bo")
    hold = limiter.reserve("ada", context=CONTEXT, member="bo")
    assert (hold.amount, limiter.settle(hold, Usage(100, output=50)).used) == (0, 100)
    assert limiter.check("ada", value=1, context=CONTEXT).reason == "limit"
    limiter.set_cap("ada", 0)
    assert limiter.check("ada", context=CONTEXT).reason == "cap"


def test_a_limit_of_nothing_gives_no_warning(make_limiter):
    limiter = make_limiter(0, limit={"warn_at": [0.8]})
    limiter.grant("ada", None, 100)
    assert limiter.allow("ada", value=1)
    assert "meter-warning" not in [each.type for each in events(limiter)]


def test_members_are_listed_only_under_the_entitlements_of_the_present_plan(make_limiter):
    limiter = make_limiter(plans={name: {"entitlements": {name: {}}} for name in ("old", "new")})
    for plan in ("old", "new"):
        limiter.set_plan("ada", plan)
        limiter.allow("ada", member="bo")
    assert [(each.member, each.entitlement) for each in limiter.members("ada")] == [("bo", "new")]
