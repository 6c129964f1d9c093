import pytest
from searches import SEARCHES, searcher


@pytest.fixture(scope="module", params=SEARCHES)
def search(request):
    return request.param


@pytest.fixture(scope="module")
def made(search, tmp_path_factory):
    """From a model to what generates in its place."""
    return lambda model, **options: searcher(search, model, tmp_path_factory.mktemp(search), **options)
