{{- /* A rule without peers would let in everyone, so none is written for an empty list. */ -}}
{{- $ourPods := dict "matchLabels" (include "kvindex.releaseLabels" . | fromYaml) }}
{{- $enginePods := include "kvindex.enginesSelector" . | fromYaml }}
{{- with .Values.networkPolicy.kvindex }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvindex.metadata" (dict "root" $) | nindent 2 }}
spec:
  podSelector: {{- toYaml $ourPods | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        # A new replica asks another for its snapshot.
        - podSelector: {{- toYaml $ourPods | nindent 12 }}
        {{- with .clients }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        {{- range include "kvindex.ports" (list $ "score") | fromYaml }}
        - {port: {{ . }}}
        {{- end }}
    {{- with $.Values.events }}
    {{- if .enabled }}
    - from:
        - podSelector: {{- toYaml $enginePods | nindent 12 }}
          namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ include "kvindex.enginesNamespace" $ | quote }}}
      ports:
        - {port: {{ .port }}{{ if gt (int .ranks) 1 }}, endPort: {{ add .port .ranks -1 }}{{ end }}}
    {{- end }}
    {{- end }}
    {{- with .extraRules }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
{{- with .Values.networkPolicy.engines }}
{{- if .enabled }}
{{- $name := print (include "kvindex.nameAmongEngines" $) "-engines" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvindex.metadata" (dict "root" $ "name" $name "namespace" $.Values.engines.namespace) | nindent 2 }}
spec:
  podSelector: {{- toYaml $enginePods | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    # Over HTTP, kvindex asks for the event ports, the model and token ids.
    - from:
        - podSelector: {{- toYaml $ourPods | nindent 12 }}
          namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
      ports: {{- concat .eventPorts .httpPorts | toYaml | nindent 8 }}
    {{- if .clients }}
    - from: {{- toYaml .clients | nindent 8 }}
      ports: {{- toYaml .httpPorts | nindent 8 }}
    {{- end }}
    {{- if .betweenEngines }}
    - from:
        - podSelector: {{- toYaml $enginePods | nindent 12 }}
    {{- end }}
    {{- with .extraRules }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
