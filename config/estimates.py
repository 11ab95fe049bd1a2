"""The `[estimates]` table."""

from tokenpace.config.fields import Seconds, Section


class EstimateSettings(Section):
    refit_every: Seconds = 3.0
