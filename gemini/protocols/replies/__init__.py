"""A reply as it arrives: decoding it, reading its answer and usage, and classifying a refusal."""
