"""Setting up the process for a long-running command."""

import logging
import resource
import sys
from contextlib import suppress


def prepare_process(log_level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kvindex").setLevel(log_level.upper())
    # The event loop waits this long for the GIL, at each step, while a thread renders a long chat.
    sys.setswitchinterval(0.0005)
    # Each engine takes a few descriptors, and the usual soft limit is 1,024.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
