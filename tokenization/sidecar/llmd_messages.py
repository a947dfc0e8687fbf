"""The protobuf messages of llm-d's `tokenization.TokenizationService`, built from their field numbers."""

from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "tokenization.TokenizationService"

# Fields are numbered from 1 in this order. On the wire, a map is a repeated key and value.
_FIELDS = {
    "InitializeTokenizerRequest": "string model_name, bool enable_thinking, bool add_generation_prompt",
    "InitializeTokenizerResponse": "bool success, string error_message",
    "TokenizeRequest": "string input, string model_name, bool add_special_tokens",
    "TokenizeResponse": "uint32[] input_ids, bool success, string error_message, uint32[] offset_pairs",
    "RenderCompletionRequest": "string model_name, string prompt",
    "RenderCompletionResponse": "string request_id, uint32[] token_ids, bool success, string error_message",
    "RenderChatCompletionRequest": (
        "string model_name, ChatMessage[] messages, string tools_json, string chat_template, "
        "bool add_generation_prompt, bool continue_final_message, string chat_template_kwargs"
    ),
    "RenderChatCompletionResponse": (
        "string request_id, uint32[] token_ids, Features features, bool success, string error_message"
    ),
    "ChatMessage": "string role, string content, ContentPart[] content_parts, string tool_calls_json",
    "ContentPart": "string type, string text, ImageUrl image_url",
    "ImageUrl": "string url",
    "Features": "HashesEntry[] mm_hashes, PlaceholdersEntry[] mm_placeholders",
    "HashesEntry": "string key, Hashes value",
    "Hashes": "string[] values",
    "PlaceholdersEntry": "string key, Placeholders value",
    "Placeholders": "Placeholder[] ranges",
    "Placeholder": "int32 offset, int32 length",
}


def _build() -> SimpleNamespace:
    """As proto2, in which every field tells whether it was set. The bytes are the same as proto3's."""
    file = descriptor_pb2.FileDescriptorProto(name="llmd.proto", package="tokenization")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for number, declaration in enumerate(fields.split(", "), 1):
            kind, field_name = declaration.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            if kind == "uint32[]":
                field.options.packed = True
            if (kind := kind.removesuffix("[]")) in _FIELDS:
                field.type, field.type_name = field.TYPE_MESSAGE, f".tokenization.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    types = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return SimpleNamespace(**{name: message_factory.GetMessageClass(types[name]) for name in _FIELDS})


messages = _build()
