apiVersion: v2
name: kvindex
description: Indexes LLM engines' KV-cache events and ranks pods by cached prefix
type: application
version: 0.1.0
appVersion: 0.1.0
# The tokenizer is a sidecar container, which older versions do not have by default.
kubeVersion: ">=1.29.0-0"
