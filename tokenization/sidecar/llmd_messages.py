"""The protobuf messages of llm-d's `tokenization.TokenizationService`, built from their field numbers."""

from kvindex.tokenization.sidecar.protobuf import build_messages

SERVICE = "tokenization.TokenizationService"

# On the wire, a map is a repeated key and value.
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

messages = build_messages("tokenization", _FIELDS)
