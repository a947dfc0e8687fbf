"""Chooses the template for a model's chat request, or says why there is none."""

from functools import lru_cache

from jinja2 import TemplateError

from kvindex.errors import InvalidTextError, NoTokenizerError
from kvindex.tokenization.backend import ENGINE_CAN, ModelSpec
from kvindex.tokenization.chat.template import ChatTemplate
from kvindex.tokenization.files import ModelFiles
from kvindex.tokenization.request import ChatMessage, TextRequest


class ChatRenderer:
    """Renders one model's chats, each with the template that vLLM would choose."""

    def __init__(self, files: ModelFiles, spec: ModelSpec) -> None:
        self.sources = (
            files.chat_templates() if spec.chat_template is None else {"default": spec.chat_template}
        )
        self._own_format = files.own_chat_format() if spec.chat_template is None else None
        self._code_shapes_tools = "def apply_chat_template" in files.code()
        self._trusts_requests = spec.trust_request_chat_template
        self._compile = lru_cache(maxsize=8)(lambda source: ChatTemplate(source, files.special_tokens))
        try:
            self._templates = {name: self._compile(source) for name, source in self.sources.items()}
        except TemplateError as error:
            raise NoTokenizerError(f"its chat template is broken: {error}") from None

    def render(self, request: TextRequest, *, trusted: bool = False) -> list[str]:
        """Return the chat's text in parts. `trusted` lets the request bring a template in any case."""
        if self._own_format:
            raise InvalidTextError(
                f"messages: vLLM renders them in the {self._own_format} format; {ENGINE_CAN}"
            )
        if request.tools and self._code_shapes_tools:
            raise InvalidTextError(
                f"tools: the model's own code renders them, and is not run here; {ENGINE_CAN}"
            )
        if request.chat_template:
            request.check_template_is_trusted(trusted or self._trusts_requests)
            return self._requested(request.chat_template).render(request)
        name = "tool_use" if request.tools is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidTextError(
                "messages: there is no chat template; use --model-setting MODEL:chat_template=FILE"
            )
        return self._templates[name].render(request)

    def sample(self, *roles: str, content: str = "x") -> str:
        """Render a chat with these roles, or nothing if the template refuses it."""
        try:
            return "".join(self.render(TextRequest(messages=[ChatMessage(role, content) for role in roles])))
        except InvalidTextError:
            return ""

    def _requested(self, source: str) -> ChatTemplate:
        try:
            return self._compile(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InvalidTextError(f"chat_template: {error}") from None
