import pytest
from google import genai
from google.oauth2.credentials import Credentials

from tokenpace.standin import StandIn


@pytest.fixture(scope="package")
def launched():
    with StandIn.launch() as server:
        yield server


@pytest.fixture
def standin(launched):
    launched.reset()
    return launched


@pytest.fixture(scope="package")
def clients(launched):
    http = {"base_url": launched.url}
    vertex = {"project": "p", "location": "global", "credentials": Credentials(token="dummy")}
    return {
        "developer": genai.Client(enterprise=False, api_key="dummy", http_options=http),
        "vertex": genai.Client(enterprise=True, http_options=http, **vertex),
    }


@pytest.fixture(params=["developer", "vertex"])
def backend(request):
    return request.param


@pytest.fixture
def models(standin, clients, backend):
    return clients[backend].models


@pytest.fixture
def developer(standin, clients):
    return clients["developer"].models
