{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
{{- $readKey := $.Values.secrets.readKey }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "kvindex.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvindex.releaseLabels" $ | nindent 6 }}
  endpoints:
    - port: http
      scheme: {{ include "kvindex.scheme" $ }}
      interval: {{ .interval }}
      # Our label `pod` names an engine, and the operator's would replace it.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: replica, sourceLabels: [__meta_kubernetes_pod_name]}
        - {action: replace, targetLabel: job, replacement: kvindex}
        # The alerts and the dashboard tell two releases in one namespace apart by this.
        - {action: replace, targetLabel: release, replacement: {{ quote $.Release.Name }}}
      {{- if $readKey.key }}
      authorization:
        credentials:
          name: {{ $readKey.name | default $.Values.secrets.name | quote }}
          key: {{ .key | default $readKey.key | quote }}
      {{- end }}
      {{- with $.Values.tls }}
      {{- if .secretName }}
      tlsConfig:
        serverName: {{ include "kvindex.host" $ }}
        {{- if .caKey }}
        ca:
          secret: {name: {{ quote .secretName }}, key: {{ quote .caKey }}}
        {{- end }}
      {{- end }}
      {{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvindex.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.grafanaDashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvindex.metadata" (dict "root" $ "name" (print (include "kvindex.name" $) "-dashboard") "labels" .labels) | nindent 2 }}
data:
  kvindex.json: | {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
