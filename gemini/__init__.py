"""Gemini: a request in wire form, its size, its reply, and one try at it through the gates. It knows no Celery."""
