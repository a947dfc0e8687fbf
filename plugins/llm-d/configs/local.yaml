# One pool without Kubernetes. Start the picker in the repository's root, or make the path absolute.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
  - type: kvindex-scorer
    parameters:
      url: http://127.0.0.1:8080
  - type: load-aware-scorer
    parameters:
      threshold: 32
  - type: kv-cache-utilization-scorer
  - type: file-discovery
    parameters:
      path: plugins/llm-d/configs/local-endpoints.yaml
      watchFile: true
dataLayer:
  discovery:
    endpoints:
      pluginRef: file-discovery
requestHandler:
  # llm-d's default parsers, with ours in place of openai-parser.
  parsers:
    - pluginRef: kvindex-openai-parser
    - pluginRef: anthropic-parser
    - pluginRef: vllmhttp-parser
    - pluginRef: passthrough-parser
schedulingProfiles:
  - name: default
    plugins:
      - pluginRef: kvindex-scorer
        weight: 1
      - pluginRef: load-aware-scorer
        weight: 4
      - pluginRef: kv-cache-utilization-scorer
        weight: 0.5
