"""A request in the form that is sent: reading it, measuring it and writing it out."""
