"""One try at an embedding request."""

from tokenpace.gemini.attempt import Attempt, Conclusion
from tokenpace.gemini.reply import Reply
from tokenpace.gemini.request import Json
from tokenpace.limiter.admission import Outcome


class EmbedAttempt(Attempt):
    def _bought(self, outcome: Outcome, reply: Reply, charges: Json) -> Conclusion:
        return Conclusion(outcome, charges | {"embeddings": reply.vectors, "truncated": reply.truncated})
