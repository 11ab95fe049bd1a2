"""What the settings alone say of a model's half-price routes."""

from tokenpace.config import Settings


def without_jobs(settings: Settings, model: str) -> str | None:
    """Why the model can have no batch jobs, if so."""
    if settings.gemini.backend == "vertex":
        return "Vertex uses flex only"
    return None if settings.models[model].on_gemini else "they go to [gemini], which does not serve this model"


def has_flex(settings: Settings, model: str) -> bool:
    """Whether the model has a flex tier. Provisioned Throughput is paid for already, and has no cheaper one."""
    return any(settings.endpoint(label).request_type != "dedicated" for label in settings.endpoints_of(model))
