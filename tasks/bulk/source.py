"""A job's rows as requests for one model, with what they have in common checked before any is made."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenpace.config import Settings
from tokenpace.gemini.batch import snake_keys
from tokenpace.gemini.options import configured_name
from tokenpace.limiter.pacer.quota import check_model
from tokenpace.tasks.arguments import InferArguments, default_model
from tokenpace.tasks.bulk.job import Job
from tokenpace.tasks.bulk.recipe import Recipe
from tokenpace.tasks.bulk.rows import RowMaker
from tokenpace.tasks.bulk.servers import Servers
from tokenpace.tasks.bulk.verdicts import check_schema
from tokenpace.tasks.json_data import Flattener


class Source(RowMaker):
    def __init__(self, job: Job, settings: Settings) -> None:
        max_bytes = round(settings.max_request_mb * 1e6)
        self.model = check_model(settings, configured_name(job.model, settings) or default_model(settings))
        self.config = snake_keys(Flattener(max_bytes, settings.gemini.backend).config(job.config or {}))
        # What every row's request has in common.
        common: dict[str, Any] = {"model": self.model, "lane": "bulk", "entitlement": job.entitlement}
        common |= {"customer": job.customer, "member": job.member, "tags": job.tags}
        self.common = InferArguments.build(["-"], common, settings)
        if "response_json_schema" in self.config:
            check_schema(self.config["response_json_schema"])
        if self.config:
            # The SDK is slow to load, so only a run with a config to check pays for it.
            from tokenpace.gemini.sdk import to_wire

            to_wire(settings.gemini, self.model, "-", self.config)
        super().__init__(job, Recipe(max_bytes=max_bytes, model=self.model, config=self.config).amended(job))
        self._keeps_changed = job.changed == "keep"
        self.servers = Servers(settings.gemini.server)

    @property
    def shared_schema(self) -> Any:
        """Once the rows have been read: the JSON Schema that all of their answers must satisfy, if there is one."""
        return None if self.has_own_schemas else self.config.get("response_json_schema")

    def recipe_to_keep(self, servers_seen: Iterable[str | None]) -> Recipe:
        """Headers may hold a secret, and answers that were kept on purpose need not match their rows."""
        servers = sorted({self.servers.current, *filter(self.servers.matches, filter(None, servers_seen))})
        recipe = replace(self.recipe, servers=None if self._keeps_changed else servers)
        if self._keeps_changed or "http_options" in self.config:
            return replace(recipe, model=None, config=None)
        return recipe
