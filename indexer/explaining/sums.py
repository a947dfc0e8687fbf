"""One explanation made of several, for a batch or for pods that read a request unalike."""

from typing import NamedTuple

from kvindex.indexer.buffers import Tokens
from kvindex.indexer.explaining.types import Explanation, PodExplanation
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.scoring.sums import RankingSum
from kvindex.indexer.scoring.types import PodScore, Ranking


class _Miss(NamedTuple):
    """What a pod lacks of one prompt."""

    size: int
    number: int
    prompt: "Tokens | None"
    row: PodExplanation


class ExplanationSum:
    """Adds up explanations. A row has sums, and the cause for the prompt that it lacks most of."""

    def __init__(self, num_prompts: int) -> None:
        self._is_batch = num_prompts > 1
        self._rankings = RankingSum()
        self._worst: dict[StreamName, _Miss] = {}

    def add(self, explanation: Explanation, number: int, prompt: "Tokens | None", all_tokens: int) -> None:
        rows = [
            PodScore(row.pod, row.dp_rank, row.score, row.cached_tokens, row.tiers, row.state, row.exact)
            for row in explanation.pods
        ]
        self._rankings.add(
            Ranking(explanation.model, explanation.prompt_tokens, rows, explanation.warnings), all_tokens
        )
        for row in explanation.pods:
            name, size = (row.pod, row.dp_rank), len(prompt or ()) - row.cached_tokens
            if name not in self._worst or size > self._worst[name].size:
                self._worst[name] = _Miss(size, number, prompt, row)

    def total(self, model: str | None, prompt_tokens: int) -> tuple[Explanation, "list[Tokens | None]"]:
        """Return the sum, and for each of its rows the prompt in which `ends_at` counts."""
        ranking = self._rankings.total(model, prompt_tokens, keeps_zeros=True)
        misses = [self._worst[row.pod, row.dp_rank] for row in ranking.pods]
        for row, miss in zip(ranking.pods, misses, strict=True):
            own = miss.row
            own.score, own.cached_tokens, own.tiers, own.exact = (
                row.score,
                row.cached_tokens,
                row.tiers,
                row.exact,
            )
            own.message = f"Prompt {miss.number}: {own.message}" if self._is_batch else own.message
        rows, prompts = [miss.row for miss in misses], [miss.prompt for miss in misses]
        return Explanation(model, prompt_tokens, rows, ranking.warnings), prompts
