"""The policy in the form that the Lua reads (lua/lib/policy.lua), and the errors for an account that it cannot find."""

import hashlib
import json
import math
from collections.abc import Iterator
from typing import Any

from tokenpace.config.fields import suggest
from tokenpace.config.policy import Credit, Entitlement, Plan, Policy
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.ledger import checks
from tokenpace.limiter.ledger.calendar import offset_table
from tokenpace.limiter.store.scripts import Common, LuaTable


def lua_policy(policy: Policy) -> Common:
    """The policy as Lua reads it.

    It is sent with each call, so Redis keeps no copy that could be stale or lost, and it is kept short.
    """
    fields = {
        "plans": "".join(f"\n{name}\t{_plan_json(policy, plan)}\n" for name, plan in policy.plans.items()),
        "default": policy.default_plan,
        "shares": {name: plan.share for name, plan in policy.plans.items() if plan.share != 1},
        "rates": "".join(_rate_lines(policy)) or None,
        "export_tags": policy.export_tags or None,
        "zone": offset_table(policy.timezone),
        "cap": policy.cap and cap_record(policy.cap.usd, policy.cap.reset, policy.cap.warn_at),
        "overshoot": None if policy.overshoot == math.inf else policy.overshoot,
        "events": policy.retention.events,
        "unread_events": policy.retention.unread_events,
        "usage_s": round(policy.retention.usage),
    }
    return Common({name: value for name, value in fields.items() if value is not None})


def cap_record(usd: float, reset: str, warn_at: list[float]) -> dict[str, Any]:
    return {"nano": checks.nano("cap", usd), "reset": _reset(reset), "warn_at": sorted(set(warn_at)) or None}


def policy_digest(policy: Policy) -> str:
    """A digest that is the same for two files that have the same plans with the same entitlements."""
    names = sorted((name, plan.default, sorted(plan.entitlements)) for name, plan in policy.plans.items())
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:12]


def account_error(policy: Policy, reply: LuaTable) -> InvalidRequest:
    customer, plan, entitlement = reply["customer"], reply.get("plan"), reply.get("entitlement")
    if plan is None:
        fix = "give them one with set_plan"
        return InvalidRequest(f"customer {customer!r} has no plan and none is the default; {fix}", kind="no_plan")
    if reply["problem"] == "plan":
        return InvalidRequest(
            f"customer {customer!r} is on plan {plan!r}, which is not in the configuration; "
            "put it back, or move them with `tokenpace customer plan`",
            kind="unknown_plan",
        )
    known = list(policy.plans[plan].entitlements)
    if entitlement is None:
        message = f"plan {plan!r} has {len(known)} entitlements, so name one; {suggest('', known)}"
    else:
        message = f"plan {plan!r} has no entitlement {entitlement!r}; {suggest(entitlement, known)}"
    return InvalidRequest(message, kind="unknown_entitlement")


def _rate_lines(policy: Policy) -> Iterator[str]:
    for name, credit in policy.credits.items():
        for model, rates in credit.rates.items():
            cached = rates.input if rates.cached is None else rates.cached
            yield f"\n{name}\t{model}\t{[rates.input, cached, rates.output]}\n"


def _plan_json(policy: Policy, plan: Plan) -> str:
    rules = {name: _rule(policy, entitlement) for name, entitlement in plan.entitlements.items()}
    return json.dumps(rules, separators=(",", ":"), ensure_ascii=False)


def _rule(policy: Policy, entitlement: Entitlement) -> list[object]:
    """The list that `read_rule` reads."""
    rule: list[object] = [None] * 12
    if (limit := entitlement.limit) is not None:
        credit = Credit() if limit.credit is None else policy.credits[limit.credit]
        price, overhead = (usd and usd * checks.NANO for usd in (credit.price, credit.overhead_cost))
        rule[:7] = [
            limit.mode,
            _reset(limit.reset),
            limit.first_hold,
            limit.value,
            price,
            overhead,
            limit.strict or None,
        ]
        rule[9:] = [limit.credit if credit.rates else None, limit.per_member, sorted(set(limit.warn_at)) or None]
    if {"estimate_basis", "estimate_segment"} & entitlement.model_fields_set:
        rule[7:9] = [entitlement.estimate_basis, entitlement.estimate_segment]
    while rule and rule[-1] is None:
        rule.pop()
    return [False if value is None else value for value in rule]


def _reset(reset: str) -> str | int:
    return int(reset.removeprefix("monthly:")) if reset.startswith("monthly:") else reset
