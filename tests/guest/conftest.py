import os
from pathlib import Path

from tests.guest.launcher import IN_GUEST

HERE = Path(__file__).parent


def pytest_collection_modifyitems(config, items):
    """Deselect these tests outside a guest, even if they were named: they overwrite devices."""
    if not os.environ.get(IN_GUEST):
        config.hook.pytest_deselected(items=[item for item in items if HERE in item.path.parents])
        items[:] = [item for item in items if HERE not in item.path.parents]
