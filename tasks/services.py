"""What the calls in one process share. Importing this loads the SDK."""

from tokenpace.limiter import Limiter
from tokenpace.tasks.counting import Sizer
from tokenpace.tasks.gemini.client import Gemini
from tokenpace.tasks.streaming import Readers


class Services:
    def __init__(self, limiter: Limiter) -> None:
        self.limiter = limiter
        self.gemini = Gemini(limiter.settings)
        self.sizer = Sizer(limiter, self.gemini)
        self.readers = Readers(limiter.store)
