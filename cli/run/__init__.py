"""`tokenpace run`: a bulk run from the command line."""
