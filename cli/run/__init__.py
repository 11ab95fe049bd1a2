"""`tokenpace run` and `tokenpace join`: bulk runs from the command line."""
