"""A run at work: feeding the broker, collecting results, and showing how it goes."""
