"""The source rows with their answers, as a table."""
