"""Keeps every test out of the user's own kernel cache and settings."""

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFCOMP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("REFCOMP_NUM_THREADS", raising=False)
        patch.setenv("REFCOMP_BUILD_JOBS", "1")  # tests run side by side, and patch what a worker would not see
        yield
