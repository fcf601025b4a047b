import logging

import pytest


@pytest.fixture(autouse=True)
def _plain_log():
    """Commands that ran in this process have taken the log over, and caplog needs it back."""
    log = logging.getLogger("ibsync")
    log.handlers, log.propagate = [], True
