"""What runs in a worker. `celery -A tokenpace.workers worker` finds the app here."""

from tokenpace.tasks import app
from tokenpace.workers.lifecycle import Lifecycle

app.steps["worker"].add(Lifecycle)

__all__ = ["app"]
