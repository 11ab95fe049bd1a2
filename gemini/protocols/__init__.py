"""Gemini's wire formats: measuring a request, reading its reply and classifying its errors, with no I/O."""
