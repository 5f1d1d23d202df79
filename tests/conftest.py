import pytest
from hypothesis import HealthCheck, settings

from .helpers import SCHEMAS

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture(params=SCHEMAS)
def encoding(request):
    return request.param
