"""Every adapter to Celery and kombu. What is left of their private interfaces is in `private.py`."""
