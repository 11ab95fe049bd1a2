"""The benchmark of a provider that refuses at random, moves its capacity and goes down."""
