"""Turns a request's body into the token ids of each profile that is still possible."""

from array import array
from functools import partial
from typing import NamedTuple

from kvindex.errors import EngineNeededError, InvalidTextError
from kvindex.tokenization import work
from kvindex.tokenization.apis.fields import Body
from kvindex.tokenization.apis.kinds import tell_api
from kvindex.tokenization.backend import ENGINE_CAN, Api, Encoded, Ids, Job, Rendering
from kvindex.tokenization.profiles import SGLANG, Choices, Profiles, explore
from kvindex.tokenization.request import ambiguity, convert, decode_body
from kvindex.tokenization.tokenizer import ModelTokenizer


class _Text(NamedTuple):
    """What an engine gives its tokenizer. The pipeline and BOS play no part in it."""

    prompts: list[list[str]]
    """Each prompt's text, in parts."""
    adds_special_tokens: bool = False
    continuation: str = ""
    """The start of the answer, where the engine tokenizes that apart."""
    ids: list[int] | None = None
    """Those that the request gives in place of text."""

    def joined(self) -> list[str]:
        return ["".join([*parts, self.continuation]) for parts in self.prompts]


class _Reading:
    """A body as one kind of request: its different texts, each with its profiles."""

    def __init__(self, tokenizer: ModelTokenizer, body: Body, api: Api, job: Job) -> None:
        """Run the template. Raises InvalidTextError."""
        self._tokenizer, self._body, self.api, self._max_tokens = tokenizer, body, api, job.max_tokens
        self.doubt: str | None = None
        self.texts: list[tuple[_Text, Profiles]] = []
        for some, text in explore(job.profiles, self._noting_gaps):
            for known, (other, theirs) in enumerate(self.texts):
                if other == text:
                    self.texts[known] = (text, theirs | some)
                    break
            else:
                self.texts.append((text, some))

    def renderings(self) -> list[Rendering]:
        renderings: list[Rendering] = []
        for text, profiles in self.texts:
            for some, prompts in explore(profiles, partial(self._encode, text)):
                for same in renderings:
                    if same.prompts == prompts:
                        same.profiles |= some
                        break
                else:
                    renderings.append(Rendering(some, prompts))
        return renderings

    def agrees_with(self, other: "_Reading") -> bool:
        """Tell whether each profile that takes the body as both kinds makes the same ids of them."""
        pairs = [(a, b) for a, ours in self.texts for b, theirs in other.texts if ours & theirs and a != b]
        if not pairs:
            return True
        if any(a.joined() != b.joined() for a, b in pairs):
            return False
        others = other.renderings()
        return all(
            a.prompts == b.prompts for a in self.renderings() for b in others if a.profiles & b.profiles
        )

    def _noting_gaps(self, choices: Choices) -> _Text:
        """Make the text. An engine that would take the request, but that we cannot follow, is a doubt."""
        try:
            return self._text(choices)
        except EngineNeededError as error:
            self.doubt = self.doubt or str(error)
            raise

    def _text(self, choices: Choices) -> _Text:
        chat = self._tokenizer.chat
        request = convert(self._body, self.api, choices, chat.traits)
        if request.messages is None:
            text = _Text([[prompt] for prompt in request.texts], request.adds_special_tokens)
        elif request.input_ids is not None:
            text = _Text([], ids=request.input_ids)
        else:
            try:
                parts, continuation = chat.prompt(request, choices)
            except InvalidTextError as error:
                if request.doubt and not isinstance(error, EngineNeededError):  # The engine may get through.
                    raise EngineNeededError(f"{error}, but {request.doubt}; {ENGINE_CAN}") from None
                raise
            if chat.sglang_encodes_again and choices.among(SGLANG) and any(self._tokenizer.wrapping(choices)):
                text = _Text([[*parts, continuation]], adds_special_tokens=True)
            else:
                text = _Text([parts], request.adds_special_tokens, continuation)
        self.doubt = self.doubt or request.doubt
        return text

    def _encode(self, text: _Text, choices: Choices) -> list[Ids]:
        if text.ids is not None:
            return [array("I", text.ids)]
        encode, salt = self._tokenizer.encode_text, self._body.cache_salt
        prompts, room = list[Ids](), self._max_tokens
        for parts in text.prompts:
            work.check()
            prompts.append(encode(parts, choices, text.adds_special_tokens, salt, room))
            room -= len(prompts[-1])
        if text.continuation:
            ids = encode([text.continuation], choices, True, salt, room + 1)
            prompts[0] += ids[1:] if ids and ids[0] == self._tokenizer.bos_id else ids
        return prompts


def render(tokenizer: ModelTokenizer, job: Job) -> Encoded:
    body = decode_body(job.body)
    api, other_api = (job.api, None) if job.api else tell_api(body, job.profiles)
    try:
        reading = _Reading(tokenizer, body, api, job)
    except EngineNeededError:
        raise
    except InvalidTextError:
        if not (other := _try_reading(tokenizer, body, other_api, job)):
            raise
        reading, other_api = other, None
    other, doubt = _try_reading(tokenizer, body, other_api, job), reading.doubt
    if other and not reading.agrees_with(other):
        doubt = ambiguity(reading.api, other.api)
    elif other:
        doubt = doubt or other.doubt
    return Encoded(reading.renderings(), reading.api, doubt, tokenizer.turn_token)


def _try_reading(tokenizer: ModelTokenizer, body: Body, api: Api | None, job: Job) -> _Reading | None:
    try:
        return _Reading(tokenizer, body, api, job) if api else None
    except InvalidTextError:
        return None
