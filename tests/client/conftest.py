import pytest

from tests.fleets import POLICY, ROOMY, limited
from tokenpace.gemini import Client

EMBEDDER = "gemini-embedding-2"
FLASH = "gemini-3.5-flash-lite"


@pytest.fixture(scope="module")
def backend():
    return "developer"


@pytest.fixture(scope="module")
def running(open_fleet, backend):
    """No workers."""
    plans = POLICY["plans"] | {"spent": limited(1), "strict": limited(10**6, strict=True)}
    models = {"m": ROOMY, FLASH: ROOMY, EMBEDDER: {"tpm": 10**9}}
    with open_fleet(
        0, models=models, plans=plans, gemini={"backend": backend}, export_tags=["app", "feature"]
    ) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def shared_client(running):
    return Client(running.settings, customer=None)


@pytest.fixture
def client(fleet, shared_client):
    yield shared_client
    for model in fleet.settings.models:
        fleet.control.resume(model)
