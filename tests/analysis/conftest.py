import jax
import pytest


@pytest.fixture
def one_device(monkeypatch):
    """As most machines have. The suite has two, over which a sweep would spread its runs."""
    if jax.default_backend() == "cpu":
        first = jax.local_devices()[:1]
        monkeypatch.setattr(jax, "local_devices", lambda *_, **__: first)
        monkeypatch.setattr(jax, "local_device_count", lambda: 1)
