# Every pod both prefills and decodes.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
  - type: kvindex-scorer
    parameters:
      url: http://kvindex:8080
  - type: load-aware-scorer
    parameters:
      threshold: 32
  - type: kv-cache-utilization-scorer
requestHandler:
  # llm-d's default parsers, with ours in place of openai-parser.
  parsers:
    - pluginRef: kvindex-openai-parser
    - pluginRef: anthropic-parser
    - pluginRef: vllmhttp-parser
    - pluginRef: passthrough-parser
schedulingProfiles:
  - name: default
    # With these weights, a wholly cached prompt is worth 16 waiting requests. Cache use spreads
    # prompts that share little, before any queue forms.
    plugins:
      - pluginRef: kvindex-scorer
        weight: 1
      - pluginRef: load-aware-scorer
        weight: 4
      - pluginRef: kv-cache-utilization-scorer
        weight: 0.5
