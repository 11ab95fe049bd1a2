"""A worker's inbox, driven by hand from a test's own thread."""

from tokenpace.limiter.store import background


class HandInbox:
    def __init__(self, app, concurrency, **options):
        self.inbox = app.make_inbox(concurrency, **options)

    def fetch(self, queues):
        self.inbox.serve(queues)
        return background.run(self.inbox.fetch())

    def move(self, delivery, stage):
        async def move():
            self.inbox.move(delivery, stage)

        background.run(move())

    def ack(self, delivery):
        background.run(self.inbox.ack(delivery))

    def hand_back(self, delivery, **options):
        background.run(self.inbox.hand_back(delivery, **options))

    def heartbeat(self, name, *, recover):
        return background.run(self.inbox.heartbeat(name, recover=recover))


def dying_inbox(app, concurrency):
    """Its leases lapse at once."""
    dying = HandInbox(app, concurrency)
    dying.inbox._lease_s = 0
    return dying
