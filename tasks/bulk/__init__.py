"""Bulk runs: a file or folder in, one line for each key out. docs/bulk.md is the manual."""

from tokenpace.tasks.bulk.forecasting import Forecast, forecast
from tokenpace.tasks.bulk.job import BulkError, Job
from tokenpace.tasks.bulk.progress import Progress, Summary
from tokenpace.tasks.bulk.runner import run
from tokenpace.tasks.bulk.worklist import Problem

__all__ = ["BulkError", "Forecast", "Job", "Problem", "Progress", "Summary", "forecast", "run"]
