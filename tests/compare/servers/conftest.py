import pytest

from support.servers import write_plain_writer


@pytest.fixture(scope="session")
def models(once):
    return once("served-models", write_plain_writer)
