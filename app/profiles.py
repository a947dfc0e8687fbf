"""The learner, which finds out which profile each pod has."""

from kvindex.indexer.backends.memory import IndexBackend
from kvindex.tokenization.profiles import Profiles
from kvindex.tokenization.settings import TokenizerSettings


class ProfileLearner:
    """Knows which profiles each pod may have."""

    def __init__(self, backend: IndexBackend, text: TokenizerSettings) -> None:
        self._backend = backend
        self._text = text
        self._probed: dict[str, Profiles] = {}

    async def run(self) -> None:
        """Look for the evidence that pending requests have left."""

    def note_probe(self, pod: str, profiles: Profiles | None) -> None:
        """Note the profiles that fit what the pod's engine has answered. None forgets its last answer."""
        if profiles:
            self._probed[pod] = profiles
        else:
            self._probed.pop(pod, None)
