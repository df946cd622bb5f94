import pytest

from localformer.curves.orders import CURVES


@pytest.fixture(autouse=True)
def own_curves_are_forgotten():
    before = dict(CURVES)
    yield
    CURVES.clear()
    CURVES.update(before)
