import pytest


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """A port check takes all cores by default, and these tests run side by side."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
