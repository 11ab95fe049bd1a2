"""A run with a deadline: flex calls and batch jobs at half price, and standard calls when time runs short."""
