"""The learner, which finds out which profile each pod has.

A pod's profiles are narrowed by the model's setting, by a probe of its engine, by the form of its events,
and by the blocks that it stores for a request on which engines differ. Where it has shown nothing itself,
it is taken to go the way of its like, and its blocks are checked before such answers, as time allows.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvindex.app.trials import Evidence, Held, Reading, Trial
from kvindex.errors import StoreError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.index.pods import PodTable, StreamInfo
from kvindex.indexer.scoring.types import Rule
from kvindex.tokenization.profiles import ALL, SGLANG, VLLM, Profiles, engine_of
from kvindex.tokenization.settings import TokenizerSettings

MAX_TRIALS = 16
"""For each model."""
MAX_TRIAL_TOKENS = 2**20
"""In all of one trial's readings."""
TRIAL_SECONDS = 60.0

_TICK_SECONDS = 0.25
_PROTECTED_SECONDS = 5.0
"""A younger trial does not make way for a new one, or under load none would last until it is served."""
_TRIALS_BEFORE_AN_ANSWER = 4
_SHARE_OF_TIME = 0.03
_BURST_SECONDS = 1.0
_ENGINES = {None: ALL, "vllm": VLLM, "sglang": SGLANG}


class Party(NamedTuple):
    """Pods that make the same of a request."""

    reading: int
    """Its number among the readings."""
    is_sure: bool
    pods: list[str]


@dataclass(slots=True)
class _Pod:
    """What one run of a pod's engine has shown."""

    restarts: int
    shown: Profiles = ALL
    leaning: Profiles = ALL
    """The best guess, which faint evidence moves too."""
    is_contested: bool = False
    """Its blocks have gone against what was known, so they count for more than a probe from then on."""
    kind: Profiles = ALL
    """By the setting, the probe and the form of its events. No blocks can overturn it."""
    hint: Profiles = 0
    """The engine that its events look like."""
    possible: Profiles = ALL
    """By all that is known of the pod itself."""


class _Standing(NamedTuple):
    """What decides how a pod's requests are read."""

    possible: Profiles
    leaning: Profiles
    looks_like_sglang: bool


@dataclass(slots=True, eq=False)
class _Pending:
    """A trial whose request no pod has been seen to serve."""

    trial: Trial
    before: Mapping[str, Held]
    """What the pods held of it at first."""
    made: float
    due: float


class _Allowance:
    """A share of the time, since a look at a trial takes milliseconds in a fleet of a thousand pods."""

    def __init__(self) -> None:
        self._repaid = 0.0

    @property
    def is_left(self) -> bool:
        return (self._repaid - time.monotonic()) * _SHARE_OF_TIME < _BURST_SECONDS

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._repaid = max(self._repaid, started) + (time.monotonic() - started) / _SHARE_OF_TIME


@dataclass(slots=True)
class _Model:
    """One model's pods and trials."""

    name: str
    allowed: Profiles
    """By the setting."""
    pods: dict[str, _Pod] = field(default_factory=dict)
    pending: list[_Pending] = field(default_factory=list)
    leaning: Profiles = ALL
    """That of the last pod to show anything."""
    listed: object = None
    """The list of streams from which the rest was worked out. None if it is out of date."""
    groups: dict[_Standing, list[str]] = field(default_factory=dict)
    assumed: dict[_Standing, Profiles] = field(default_factory=dict)
    profiles: Profiles = ALL


class ProfileLearner:
    """Knows which profiles each pod may have. It needs only the index, so a scorer learns for itself."""

    def __init__(self, backend: IndexBackend, text: TokenizerSettings) -> None:
        self._backend = backend
        self._text = text
        self._probes: dict[str, tuple[str | None, Profiles]] = {}
        self._models: dict[str, _Model] = {}
        self._no_pods = PodTable()
        self._before_answers, self._in_background = _Allowance(), _Allowance()

    def profiles_of(self, model: str) -> Profiles:
        """Return the profiles for which a request must be read."""
        return self._model(model).profiles

    def allowed_for(self, model: str) -> Profiles:
        return _ENGINES[self._text.of_model(model).engine]

    def note_probe(self, pod: str, profiles: Profiles | None, model: str | None = None) -> None:
        """Note the profiles that fit what the pod's engine has answered. None forgets its last answer."""
        if profiles:
            self._probes[pod] = model, profiles
        else:
            self._probes.pop(pod, None)
        for state in self._models.values():
            state.listed = None

    async def divide(
        self, model: str, readings: Sequence[Reading], trial: Trial | None, engines: Profiles
    ) -> list[Party]:
        """Tell which pods go which way on a request, once their blocks have had their say.

        `engines` are those whose own fields the request has. They decide for pods of an unknown kind.
        """
        state = self._model(model)
        if trial and self._before_answers.is_left and _can_be_shown(state, trial):
            with self._before_answers.spending():
                telling = [each for each in state.pending if _can_be_shown(state, each.trial)]
                await self._begin(state, trial)
                for pending in reversed(telling[-_TRIALS_BEFORE_AN_ANSWER:]):
                    if not all(party.is_sure for party in _parties(self._model(model), readings, engines)):
                        await self._hear_again(state, pending)
        return _parties(self._model(model), readings, engines)

    async def begin_trial(self, model: str, trial: Trial) -> None:
        """Begin a trial for which no answer waits."""
        if self._in_background.is_left and trial.can_narrow(ALL):
            with self._in_background.spending():
                await self._begin(self._model(model), trial)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            with suppress(StoreError):
                await self.hear_trials()

    async def hear_trials(self) -> None:
        """Look for the blocks of the trials that are due. Each waits twice as long as the time before."""
        for name, state in list(self._models.items()):
            now = time.monotonic()
            state.pending = [each for each in state.pending if now - each.made < TRIAL_SECONDS]
            for pending in [each for each in state.pending if each.due <= now]:
                if self._in_background.is_left:
                    pending.due = 2 * now - pending.made
                    with self._in_background.spending():
                        await self._hear_again(state, pending)
                    await asyncio.sleep(0)
            if not (self._model(name).pods or state.pending):
                del self._models[name]

    async def _begin(self, state: _Model, trial: Trial) -> None:
        """Hear a trial, and keep it until some pod has served its request, if there is room."""
        held = await self._look_up(trial)
        if self._weigh(state, trial, held, held) or trial.size > MAX_TRIAL_TOKENS:
            return
        pending, now = state.pending, time.monotonic()
        if len(pending) == MAX_TRIALS and now - pending[0].made > _PROTECTED_SECONDS:
            del pending[0]
        if len(pending) < MAX_TRIALS:
            pending.append(_Pending(trial, held, now, now))

    async def _hear_again(self, state: _Model, pending: _Pending) -> None:
        held = await self._look_up(pending.trial)
        if self._weigh(state, pending.trial, held, pending.before) and pending in state.pending:
            state.pending.remove(pending)

    async def _look_up(self, trial: Trial) -> Mapping[str, Held]:
        """Find what each pod holds of the readings, past the start that they all share."""
        held: dict[str, dict[int, int]] = {}
        for number, query in enumerate(trial.queries):
            asked = replace(
                query, pods=None, group=None, rule=Rule.ANY_TIER, bypasses_cache=False, doubts=(), repeats=0
            )
            asked.skips_shared = True  # Another pod's blocks say nothing of this one's way.
            for row in (await self._backend.rank(asked)).pods:
                if row.cached_tokens > trial.first_parting:
                    own = held.setdefault(row.pod, {})
                    own[number] = max(own.get(number, 0), row.cached_tokens)
        return held

    def _weigh(
        self, state: _Model, trial: Trial, held: Mapping[str, Held], before: Mapping[str, Held]
    ) -> bool:
        """Learn from what the pods hold of a trial. Returns whether one has served it."""
        table, is_served = self._table(state.name), False
        self._refresh(state)
        for name in held.keys() & table.by_pod.keys():
            pod = state.pods[name]
            size = max(each.layout.alignment if each.layout else 1 for each in table.by_pod[name])
            evidence = trial.weigh(held[name], before.get(name, {}), size, pod.kind, pod.hint)
            _learn(state, pod, trial, evidence)
            is_served |= bool(evidence.whole)
        return is_served

    def _table(self, model: str) -> PodTable:
        return self._backend.view.by_model.get(model, self._no_pods)

    def _model(self, name: str) -> _Model:
        state = self._models.get(name) or self._models.setdefault(name, _Model(name, self.allowed_for(name)))
        self._refresh(state)
        return state

    def _refresh(self, state: _Model) -> None:
        """Group the model's pods anew, if they or what is known of them have changed."""
        table = self._table(state.name)
        if state.listed is table.in_order:
            return
        probed = [pod for pod, (model, _) in self._probes.items() if model == state.name]
        known, state.pods, state.groups, holding = state.pods, {}, {}, 0
        for name in dict.fromkeys([*table.by_pod, *probed]):
            streams = table.by_pod.get(name, ())
            restarts, form = sum(stream.restarts for stream in streams), _engines_by_form(streams)
            pod = known[name] if name in known and known[name].restarts == restarts else _Pod(restarts)
            # SGLang's events are known by what they lack, which is too little to be sure of.
            probe = self._probes.get(name, (None, ALL))[1]
            probed_kind = ALL if probe & VLLM and probe & SGLANG else engine_of(probe)
            pod.kind = _narrowed(state.allowed, [probed_kind, form if form == VLLM else ALL])
            pod.hint = 0 if form == ALL else form
            pod.possible = _narrowed(pod.kind, [pod.shown, ALL if pod.is_contested else probe])
            standing = _Standing(pod.possible, _narrowed(pod.leaning, [form]), form == SGLANG)
            state.pods[name] = pod
            state.groups.setdefault(standing, []).append(name)
            holding |= pod.possible if any(stream.layout for stream in streams) else 0
        state.assumed = {standing: _assumed(standing, state.groups) for standing in state.groups}
        for profiles in state.assumed.values():
            holding |= profiles
        state.profiles, state.listed = holding or state.allowed, table.in_order


def _narrowed(profiles: Profiles, others: Iterable[Profiles]) -> Profiles:
    """Keep to each of the others in turn, but for those that would leave nothing."""
    for other in others:
        profiles = profiles & other or profiles
    return profiles


def _engines_by_form(streams: Iterable[StreamInfo]) -> Profiles:
    """Tell the engine by the fields of its events. The oldest form is common to both."""
    styles = [stream.layout.style for stream in streams if stream.layout]
    if any(style.shows_media for style in styles):
        return VLLM
    return SGLANG if any(style.shows_salt for style in styles) else ALL


def _assumed(standing: _Standing, fleet: Collection[_Standing]) -> Profiles:
    """Return the profiles on which all pods agree that could be like this one, unless it leans elsewhere."""
    agreed = standing.possible
    for other in fleet:
        if other.possible & standing.possible & standing.leaning:
            agreed &= other.possible
    return agreed if agreed & standing.leaning else standing.possible


def _can_be_shown(state: _Model, trial: Trial) -> bool:
    """Tell whether some pod could still go either way in a trial."""
    return any(trial.can_narrow(standing.possible) for standing in state.groups)


def _learn(state: _Model, pod: _Pod, trial: Trial, evidence: Evidence) -> None:
    expected = pod.possible & sum(trial.profiles)
    if not expected & evidence.faint or not pod.kind & sum(trial.profiles) & ~evidence.faint:
        return
    before = pod.shown, pod.leaning, pod.is_contested
    if not expected & ~evidence.whole:
        pod.shown, pod.is_contested = ALL, True
    elif expected & ~evidence.clear:
        pod.shown &= ~evidence.clear
    if expected & ~evidence.faint or pod.is_contested:
        state.leaning = pod.leaning = pod.leaning & ~evidence.faint or ALL & ~evidence.faint
    if before != (pod.shown, pod.leaning, pod.is_contested):
        state.listed = None


def _parties(state: _Model, readings: Sequence[Reading], engines: Profiles) -> list[Party]:
    """Divide the pods. A model with none has one party, for those that a request may name."""
    parties: defaultdict[tuple[int, bool], list[str]] = defaultdict(list)
    for standing, pods in state.groups.items() or [(_Standing(state.allowed, ALL, False), [])]:
        assumed = state.assumed.get(standing, state.allowed)
        if engines:
            assumed = _narrowed(assumed, [SGLANG if standing.looks_like_sglang else engines])
        # A pod whose engine would refuse the request has no number of its own to be right about.
        accepted = _narrowed(sum(reading.profiles for reading in readings), [assumed])
        likely = _narrowed(accepted, [standing.leaning, state.leaning])
        number = next(i for i, reading in enumerate(readings) if reading.profiles & likely & -likely)
        parties[number, not accepted & ~readings[number].profiles] += pods
    return [Party(*way, pods) for way, pods in parties.items()]
