import pytest
from world import World


@pytest.fixture
def rough(tmp_path):
    """A world in which the guard is expected to meet faults."""
    world = World(tmp_path)
    yield world
    world.close()


@pytest.fixture
def w(rough):
    """A world behind the resident server. The guard fails open, so a fault would pass unseen if the log went unread."""
    yield rough
    assert rough.faults() == []


@pytest.fixture(params=["server", "command"])
def each_door(request, w):
    w.door = request.param
    return w
