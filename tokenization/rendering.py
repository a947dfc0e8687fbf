"""Turns a request's body into the token ids of each profile that is still possible."""

from kvindex.tokenization.backend import Api, Encoded, Ids, Job, Rendering
from kvindex.tokenization.profiles import explore
from kvindex.tokenization.request import parse_request
from kvindex.tokenization.tokenizer import ModelTokenizer


def render(tokenizer: ModelTokenizer, job: Job) -> Encoded:
    request = parse_request(job.body)
    renderings: list[Rendering] = []
    for profiles, ids in explore(job.profiles, lambda choices: tokenizer.encode(request, choices)):
        _add(renderings, profiles, [ids])
    api = Api.COMPLETIONS if request.messages is None else Api.CHAT
    return Encoded(renderings, api, turn_token=tokenizer.turn_token)


def _add(renderings: list[Rendering], profiles: int, prompts: list[Ids]) -> None:
    for rendering in renderings:
        if rendering.prompts == prompts:
            rendering.profiles |= profiles
            return
    renderings.append(Rendering(profiles, prompts))
