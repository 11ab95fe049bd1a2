"""The readers: from files as people keep them to records."""
