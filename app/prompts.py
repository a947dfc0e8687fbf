"""The reader of prompts, which makes a request's body into the queries for each party of pods."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

from msgspec.structs import replace

from kvindex.app.bodies import MAX_PROMPTS, Body, ParsedBody, ScoreBody, too_many_prompts, too_many_tokens
from kvindex.app.lessons import SIGN_SECONDS, ConfigReader, Lesson, Lessons
from kvindex.app.profiles import Party, ProfileLearner
from kvindex.app.replicas import Replicas
from kvindex.app.settings import Settings
from kvindex.app.trials import Reading, Trial
from kvindex.errors import (
    InvalidTextError,
    KvindexError,
    NoTokenizerError,
    TokenizationError,
    TooManyTokensError,
)
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.buffers import Tokens, shared_length
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.scoring.names import find_target, match_names
from kvindex.indexer.scoring.types import MediaItem, Query, Share, Target
from kvindex.tokenization.backend import Api, Encoded, Job, Rendering
from kvindex.tokenization.profiles import SGLANG, VLLM, VLLM_0_36, Choices, explore
from kvindex.tokenization.request import parse_request
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.settings import TokenizerSettings
from kvindex.tokenization.truncation import AS_MANY_AS_FIT, Frame

UNKNOWN_LENGTH = Doubt(DoubtKind.UNKNOWN_LENGTH)

_RECHECK_SECONDS = 0.5
_RECHECK_SHARE = 0.02
"""Of the time, at most."""
_MAX_RECHECKED_BYTES = 2**20


class PromptReader:
    """Tokenizes and cuts a request as each pod's engine would, and applies the fields that change a hit."""

    def __init__(
        self,
        settings: Settings,
        text: TokenizerSettings,
        backend: IndexBackend,
        tokenizers: Tokenizers,
        learner: ProfileLearner,
        text_models: set[str],
        lessons: Lessons,
        configs: ConfigReader,
        replicas: Replicas | None = None,
    ) -> None:
        self.text_models = text_models
        """Those that have a `--tokenizer`, or have been asked by text."""
        self._settings = settings
        self._text = text
        self._backend = backend
        self._tokenizers = tokenizers
        self._learner = learner
        self._lessons = lessons
        self._configs = configs
        self._replicas = replicas
        self._latest: dict[str, tuple[ParsedBody[ScoreBody], Query]] = {}

    async def read(self, body: ParsedBody[Body], query: Query) -> list[Share]:
        """Complete a query that has the body's names. The first share is that of most candidates.

        It lists no pods, since it is for all that no other share has.
        """
        model = query.target.model or ""
        if body.tokens is None:
            encoded = await self._encode(body, query.target)
        else:
            rendering = Rendering(self._learner.profiles_of(model), [body.tokens, *body.rest])
            encoded = Encoded([rendering], body.api or Api.COMPLETIONS)
        readings = await self._readings(body, query, encoded)
        if body.tokens is None and _can_be_rechecked(body, encoded):
            self._latest[model] = ParsedBody(body.fields, None, body.json, body.api), query
        if body.tokens is None and self._replicas and self._replicas.differences:
            doubts = self._replicas.text_doubts(model, has_template=encoded.api is not Api.COMPLETIONS)
            readings = [
                Reading(profiles, [replace(each, doubts=(*each.doubts, *doubts)) for each in queries])
                for profiles, queries in readings
            ]
        if len(readings) == 1:
            return [Share(readings[0].queries, ())]
        trial = None if encoded.doubt else Trial(readings, encoded.turn_token)
        parties = await self._learner.divide(model, readings, trial, body.fields.engines(encoded.api))
        return self._shares(readings, parties, query)

    def note_signs(self, fields: ScoreBody, target: Target) -> None:
        """Learn from a request that is on its way to an engine, before that engine's events can mislead."""
        if target.model and (signs := fields.signs):
            with suppress(NoTokenizerError):  # No name is remembered that only a request has.
                self._lessons.give(Lesson(self.known_model(target), None, signs), SIGN_SECONDS)

    def known_model(self, target: Target) -> str:
        """Return the model to tokenize for. A request alone must not make us read a path or download."""
        view, model = self._backend.view, target.model
        aliased, adapted = view.settings.aliases.values(), view.settings.adapters.values()
        known = view.by_model, self._tokenizers.named_models, self._text.models, aliased, adapted
        if model is None or not any(model in names for names in known):
            name = f"the model {target.name!r}" if target.name else "a request that names no model"
            raise NoTokenizerError(
                f"no tokenizer for {name}: no pod has announced it, and no --tokenizer names it"
            )
        return model

    async def run(self) -> None:
        """Put what has been learned to the test now and then, away from any request's path."""
        pause = _RECHECK_SECONDS
        while True:
            await asyncio.sleep(pause)
            started = time.monotonic()
            await self.recheck()
            pause = min(max(_RECHECK_SECONDS, (time.monotonic() - started) / _RECHECK_SHARE), 60)

    async def recheck(self) -> None:
        """Make a trial of each model's latest text, with the profiles that have been ruled out too."""
        latest, self._latest = self._latest, {}
        for model, (body, query) in latest.items():
            if (allowed := self._learner.allowed_for(model)) != self._learner.profiles_of(model):
                with suppress(KvindexError):
                    encoded = await self._tokenizers.encode(model, Job(body.json, body.api, allowed))
                    readings = await self._readings(body, query, encoded)
                    if len(readings) > 1 and not encoded.doubt:
                        await self._learner.begin_trial(model, Trial(readings, encoded.turn_token))

    async def _encode(self, body: ParsedBody[Body], target: Target) -> Encoded:
        try:
            model = self.known_model(target)
        except NoTokenizerError:
            await asyncio.to_thread(parse_request, body.json, body.api)  # It is a 400 for any model.
            raise
        job = Job(body.json, body.api, self._learner.profiles_of(model), self._settings.max_prompt_tokens)
        try:
            encoded = await self._tokenizers.encode(model, job)
        except TooManyTokensError:
            raise too_many_tokens(body.fields.prompt_field, self._settings) from None
        self.text_models.add(model)
        if not encoded.is_from_engine:
            with suppress(TokenizationError):
                await self._configs.read_once(model)
        prompts = encoded.renderings[0].prompts
        if len(prompts) > MAX_PROMPTS:
            raise too_many_prompts(body.fields.prompt_field)
        if sum(map(len, prompts)) > self._settings.max_prompt_tokens:
            raise too_many_tokens(body.fields.prompt_field, self._settings)
        return encoded

    async def _readings(self, body: ParsedBody[Body], query: Query, encoded: Encoded) -> list[Reading]:
        fields, readings = body.fields, list[Reading]()
        for rendering in encoded.renderings:
            frame = await self._frame(fields, query, encoded, rendering) if body.tokens is None else Frame()

            def read(choices: Choices, rendering: Rendering = rendering, frame: Frame = frame) -> list[Query]:
                return self._queries(fields, query, encoded, rendering, frame, choices)

            for profiles, queries in explore(rendering.profiles, read):
                same = next((i for i, known in enumerate(readings) if known.queries == queries), None)
                if same is None:
                    readings.append(Reading(profiles, queries))
                else:
                    readings[same] = Reading(profiles | readings[same].profiles, queries)
        return readings

    def _queries(
        self,
        fields: ScoreBody,
        query: Query,
        encoded: Encoded,
        rendering: Rendering,
        frame: Frame,
        choices: Choices,
    ) -> list[Query]:
        """Return the queries of one rendering, for the engine that `choices` describes."""
        api, prompts = encoded.api, rendering.prompts
        doubts = [Doubt(DoubtKind.OTHER, encoded.doubt)] if encoded.doubt else []
        doubts += fields.doubts()
        if not encoded.is_truncated and fields.limit_of(api) is not None and not choices.among(SGLANG):
            length = encoded.max_model_len or self._tokenizers.max_model_len(query.target.model or "")
            doubts += [UNKNOWN_LENGTH] if fields.limit_of(api) == AS_MANY_AS_FIT and not length else []
            prompts = [fields.cut(ids, api, frame, length, choices) for ids in prompts]
        if encoded.api is not Api.EMBEDDINGS:
            self._check_lengths(fields.prompt_field, prompts, query.target.model or "", choices)
        salt = fields.salt(api, choices)
        media = query.media or [MediaItem(*item) for item in rendering.media]
        bypasses, repeats = fields.bypasses_cache(api, choices), _repeats(prompts, fields.forks(api))
        targets = self._targets(fields, query.target, api, len(prompts), choices)
        return [
            Query(
                target,
                ids,
                salt,
                media,
                query.pods,
                bypasses,
                tuple(doubts),
                query.rule,
                repeated,
                group=query.group,
            )
            for target, ids, repeated in zip(targets, prompts, repeats, strict=True)
        ]

    def _check_lengths(self, field: str, prompts: Sequence[Tokens], model: str, choices: Choices) -> None:
        """Refuse what the engine would. SGLang can be told to cut a prompt that is too long."""
        if field != "token_ids" and not all(prompts):
            raise InvalidTextError(f"{field}: a prompt has no tokens")
        most, length = self._tokenizers.engines_length(model), max(map(len, prompts))
        if most and length > most and not choices.among(SGLANG):
            raise InvalidTextError(f"{field}: {length} tokens, but the engines take {most}")

    def _targets(
        self, fields: ScoreBody, target: Target, api: Api, count: int, choices: Choices
    ) -> list[Target]:
        """Return each prompt's target. For SGLang, `lora_path` names one adapter for all, or one for each."""
        adapters = None if target.adapter else fields.adapters(api, count, choices)
        if adapters is None:
            return [target] * count
        view, named = self._backend.view, self._tokenizers.named_models
        return [find_target(view, target.name, adapter, named) for adapter in adapters]

    async def _frame(self, fields: ScoreBody, query: Query, encoded: Encoded, rendering: Rendering) -> Frame:
        """Count the special tokens that a truncation would spare. Not every backend can simply be asked."""
        profiles = rendering.profiles & (VLLM_0_36 if fields.truncation_side else VLLM)
        limit = None if encoded.is_truncated else fields.limit_of(encoded.api)
        if limit is None or limit >= max(map(len, rendering.prompts)):
            return Frame()
        if not (profiles and fields.is_framed(encoded.api)):
            return Frame()
        model = query.target.model or ""
        whole, bare = [
            (await self._tokenizers.encode(model, Job(body, Api.COMPLETIONS, profiles))).ids
            for body in (b'{"prompt": "a"}', b'{"prompt": "a", "add_special_tokens": false}')
        ]
        before = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), None)
        return Frame() if before is None else Frame(before, len(whole) - len(bare) - before)

    def _shares(self, readings: Sequence[Reading], parties: list[Party], query: Query) -> list[Share]:
        """Give each party's candidates its reading, with its doubt. Theirs are the caller's spellings."""
        if (query.pods is not None or query.group is not None) and len(parties) > 1:
            table = self._backend.view.by_model.get(query.target.model or "")
            members = table.of_group(query.group).by_pod if table else {}
            meant = match_names(dict.fromkeys(members if query.pods is None else query.pods), members)
            spelt = [party._replace(pods=_spellings(meant, party.pods)) for party in parties]
            parties = [party for party in spelt if party.pods] or spelt[:1]
        sizes = Counter[int]()
        for party in parties:
            sizes[party.reading] += len(party.pods)
        parties = sorted(parties, key=lambda party: (-sizes[party.reading], party.reading, not party.is_sure))
        usual = [each.tokens for each in readings[parties[0].reading].queries]
        shares: list[Share] = []
        for number, is_sure, pods in parties:
            queries = readings[number].queries
            if not is_sure or [each.tokens for each in queries] != usual:
                doubt = Doubt(DoubtKind.OTHER_WAY if is_sure else DoubtKind.UNVERIFIED)
                queries = [replace(each, doubts=(*each.doubts, doubt)) for each in queries]
            shares.append(Share(queries, pods if shares else ()))
        return shares


def _can_be_rechecked(body: ParsedBody[Body], encoded: Encoded) -> bool:
    return len(body.json) <= _MAX_RECHECKED_BYTES and not encoded.is_from_engine


def _spellings(meant: dict[str, str], pods: Iterable[str]) -> list[str]:
    wanted = set(pods)
    return [name for name, pod in meant.items() if pod in wanted]


def _repeats(prompts: Sequence[Tokens], forks: bool) -> list[int]:
    """Return how many of each prompt's tokens another part of the same request may compute first."""
    if forks:
        return list(map(len, prompts))
    repeats = [0] * len(prompts)
    if len(prompts) > 1:
        for first, second in pairwise(sorted(range(len(prompts)), key=lambda i: prompts[i].tobytes())):
            repeats[second] = shared_length(prompts[first], prompts[second])
    return repeats
