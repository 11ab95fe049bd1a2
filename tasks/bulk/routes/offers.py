"""What the settings alone say of a model's half-price routes."""

from tokenpace.config import Settings


def without_jobs(settings: Settings, model: str) -> str | None:
    """Why the model can have no batch jobs, if so."""
    if settings.gemini.backend == "vertex":
        return "Vertex uses flex only"
    return None if settings.models[model].on_gemini else "they go to [gemini], which does not serve this model"
