"""The Gemini adapter. Only `sizing`, `media`, `refusals` and `redact` can be imported without loading the SDK."""
