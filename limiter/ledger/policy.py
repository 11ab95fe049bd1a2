"""The policy in the form that the Lua reads (lua/lib/policy.lua), and the errors for an account that it cannot find."""

import json
from typing import Any

import msgpack

from tokenpace.config.fields import suggest
from tokenpace.config.policy import Entitlement, Policy
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.ledger import checks
from tokenpace.limiter.ledger.calendar import offset_table
from tokenpace.limiter.store import Reply


def pack_policy(policy: Policy) -> bytes:
    """Packed once and sent with each call, so Redis keeps no copy that could be stale or lost."""
    lines = [
        f"\n{name}\t{json.dumps({key: _rule(policy, each) for key, each in plan.entitlements.items()}, **_COMPACT)}\n"
        for name, plan in policy.plans.items()
    ]
    packed: bytes = msgpack.packb(
        {
            "plans": "".join(lines),
            "default": policy.default_plan,
            "no_limit": _rule(policy, Entitlement()),
            "zone": offset_table(policy.timezone),
            "cap": policy.cap and cap_record(policy.cap.usd, policy.cap.reset),
            "events": policy.retention.events,
            "unread_events": policy.retention.unread_events,
            "usage_s": round(policy.retention.usage),
        },
        use_bin_type=False,
    )
    return packed


def cap_record(usd: float, reset: str) -> dict[str, Any]:
    return {"nano": checks.nano("cap", usd), "reset": _reset(reset)}


def account_error(policy: Policy, reply: Reply) -> InvalidRequest:
    customer, plan, entitlement = reply["customer"], reply.get("plan"), reply.get("entitlement")
    if plan is None:
        return InvalidRequest(f"customer {customer!r} has no plan and none is the default; give them one with set_plan")
    if reply["problem"] == "plan":
        return InvalidRequest(
            f"customer {customer!r} is on plan {plan!r}, which is not in the configuration; "
            "put it back, or move them with `tokenpace customer plan`"
        )
    known = list(policy.plans[plan].entitlements)
    if entitlement is None:
        return InvalidRequest(f"plan {plan!r} has {len(known)} entitlements, so name one; {suggest('', known)}")
    return InvalidRequest(f"plan {plan!r} has no entitlement {entitlement!r}; {suggest(entitlement, known)}")


_COMPACT: dict[str, Any] = {"separators": (",", ":"), "ensure_ascii": False}


def _rule(policy: Policy, entitlement: Entitlement) -> dict[str, Any]:
    rule: dict[str, Any] = {"basis": entitlement.estimate_basis, "segment": entitlement.estimate_segment}
    if (limit := entitlement.limit) is None:
        # Hard and monthly, which is what a limit set for one customer then becomes.
        return rule | {"mode": "hard", "reset": 1, "increment": 1000}
    rule |= {"mode": limit.mode, "reset": _reset(limit.reset), "increment": limit.first_hold}
    rule |= {"limit": limit.value, "strict": limit.strict or None}
    if limit.credit is not None:
        credit = policy.credits[limit.credit]
        rule["price"] = credit.price * checks.NANO
        rule["overhead"] = None if credit.overhead_cost is None else credit.overhead_cost * checks.NANO
    return {key: value for key, value in rule.items() if value is not None}


def _reset(reset: str) -> str | int:
    return int(reset.removeprefix("monthly:")) if reset.startswith("monthly:") else reset
