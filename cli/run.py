"""`tokenpace run`: a resumable bulk run."""


def run() -> None:
    """Send every row of a file, and write one result for each."""
    raise NotImplementedError
