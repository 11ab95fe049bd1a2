"""Bulk runs: rows in, one line for each key out, and the two joined into a table. docs/bulk.md is the manual."""

from tokenpace.tasks.bulk.forecasting.forecast import Forecast, forecast
from tokenpace.tasks.bulk.job import BulkError, Job
from tokenpace.tasks.bulk.joining.join import Joined, frame, join
from tokenpace.tasks.bulk.runner import run
from tokenpace.tasks.bulk.sending.progress import Progress, Routes, Summary
from tokenpace.tasks.bulk.worklist import Problem

__all__ = [
    "BulkError",
    "Forecast",
    "Job",
    "Joined",
    "Problem",
    "Progress",
    "Routes",
    "Summary",
    "forecast",
    "frame",
    "join",
    "run",
]
