# Pods carry the label llm-d.ai/role, with the value prefill or decode.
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
  - type: prefill-filter
  - type: decode-filter
  # A decode pod prefills by itself when kvindex says that it lacks fewer tokens than this.
  - type: prefix-based-pd-decider
    parameters:
      nonCachedTokens: 256
      prefixMatchInfoProducerName: kvindex-scorer
  - type: disagg-profile-handler
    parameters:
      deciders:
        prefill: prefix-based-pd-decider
requestHandler:
  # llm-d's default parsers, with ours in place of openai-parser.
  parsers:
    - pluginRef: kvindex-openai-parser
    - pluginRef: anthropic-parser
    - pluginRef: vllmhttp-parser
    - pluginRef: passthrough-parser
schedulingProfiles:
  - name: prefill
    plugins:
      - pluginRef: prefill-filter
      - pluginRef: kvindex-scorer
        weight: 1
      - pluginRef: load-aware-scorer
        weight: 4
      - pluginRef: kv-cache-utilization-scorer
        weight: 0.5
  - name: decode
    plugins:
      - pluginRef: decode-filter
      - pluginRef: kvindex-scorer
        weight: 1
      - pluginRef: load-aware-scorer
        weight: 4
      - pluginRef: kv-cache-utilization-scorer
        weight: 0.5
