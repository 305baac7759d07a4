import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("project", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("project")


@pytest.fixture(scope="session")
def drafts(tmp_path_factory):
    from tiny_drafts import write_drafts

    return write_drafts(tmp_path_factory.mktemp("drafts"))
