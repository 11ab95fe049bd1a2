"""`tokenpace demo`: the whole system on the stand-in."""
