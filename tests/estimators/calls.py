"""Making calls through a Limiter, for the hold estimator's tests."""

import random


def settle(limiter, basis, used, customer="ada", **context):
    context = {"model": "m", "input": basis} | context
    hold = limiter.reserve(customer, "chat", context=context)
    limiter.settle(hold, used, context=context)
    return hold


def estimate(limiter, basis, customer="ada", quantile=None, **context):
    return limiter.holds.estimate(customer, "chat", {"model": "m", "input": basis} | context, quantile)


def settle_fan(limiter, count):
    """Output is up to twice the input, so the 0.9 quantile's slope is 2.8 while the mean's is 2."""
    rng = random.Random(1)
    for _ in range(count):
        basis = rng.randint(100, 5000)
        settle(limiter, basis, round(basis * rng.uniform(1, 3)))
