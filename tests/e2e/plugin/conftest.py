import pytest

from tests.support.picker import shipped_config
from tests.support.picker_fleet import MODEL, Fleet
from tests.support.picks import LASTING_CLAIMS


@pytest.fixture(scope="module")
def pool(smol_folder):
    """Four pods, for the tests that harm nothing. Each uses prompts of its own."""
    with Fleet(["decode"] * 4, f"--tokenizer={MODEL}={smol_folder}", LASTING_CLAIMS) as fleet:
        yield fleet


@pytest.fixture
def start_picker(own):
    """A busy machine must not turn a score into a timeout, so the default here is long."""

    def start(fleet, config="one-pool", environment=None, **parameters):
        parameters = {"url": fleet.service.url, "timeout": "30s", "feedbackRate": 0, **parameters}
        return own(fleet.picker(shipped_config(config, **parameters), environment))

    return start
