{{/* Names, labels and selectors. A role is "all" in memory, and "score" or "ingest" on a store. */}}

{{- define "kvindex.name" -}}
{{- $ofRelease := ternary .Release.Name (print .Release.Name "-kvindex") (contains "kvindex" .Release.Name) -}}
{{- .Values.fullnameOverride | default $ofRelease | trunc 56 | trimSuffix "-" -}}
{{- end -}}

{{/* The name of a role's Deployment and Service. Takes (list $ ROLE). */}}
{{- define "kvindex.nameOfRole" -}}
{{- include "kvindex.name" (first .) }}{{ if eq (last .) "ingest" }}-ingest{{ end -}}
{{- end -}}

{{- define "kvindex.host" -}}
{{- include "kvindex.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "kvindex.scheme" -}}
{{- if .Values.tls.secretName }}https{{ else }}http{{ end -}}
{{- end -}}

{{/* Empty if the index is in memory. */}}
{{- define "kvindex.hasStore" -}}
{{- if or .Values.store.url .Values.store.urlSecret.name }}true{{ end -}}
{{- end -}}

{{/* The release's roles, as words. */}}
{{- define "kvindex.roles" -}}
{{- if include "kvindex.hasStore" . }}score ingest{{ else }}all{{ end -}}
{{- end -}}

{{- define "kvindex.releaseLabels" -}}
app.kubernetes.io/name: kvindex
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Selects a role's pods. "all" and "score" are alike, so that a release can move to a store. Takes (list $ ROLE). */}}
{{- define "kvindex.roleLabels" -}}
{{ include "kvindex.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ ternary "ingest" "score" (eq (last .) "ingest") }}
{{- end -}}

{{/* An object's metadata. Takes a dict with `root`, and any of `name`, `namespace` and more `labels`. */}}
{{- define "kvindex.metadata" -}}
{{- $labels := include "kvindex.releaseLabels" .root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" .root.Chart.AppVersion -}}
{{- $_ = set $labels "app.kubernetes.io/managed-by" .root.Release.Service -}}
name: {{ .name | default (include "kvindex.name" .root) | quote }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
labels: {{- merge $labels (.labels | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{- define "kvindex.enginesNamespace" -}}
{{- .Values.engines.namespace | default .Release.Namespace -}}
{{- end -}}

{{/* The name of what we put in the engines' namespace, where releases of one name from several namespaces may meet. */}}
{{- define "kvindex.nameAmongEngines" -}}
{{- include "kvindex.name" . }}{{ if ne (include "kvindex.enginesNamespace" .) .Release.Namespace }}-{{ .Release.Namespace }}{{ end -}}
{{- end -}}

{{/* `engines.selector` as a LabelSelector. */}}
{{- define "kvindex.enginesSelector" -}}
{{- $key := `[A-Za-z0-9][\w./-]*` -}}
{{- $value := `\s*[\w.-]*\s*` -}}
{{- $term := printf `\s*(!\s*%s|%s(\s*(==?|!=)%s|\s+(in|notin)\s*\(%s(,%s)*\))?)\s*` $key $key $value $value $value -}}
{{- $selector := .Values.engines.selector -}}
{{- if not (regexMatch (printf "^%s(,%s)*$" $term $term) $selector) -}}
{{- fail (printf "engines.selector %q is not a label selector, such as app=vllm,role in (prefill,decode)" $selector) -}}
{{- end -}}
matchExpressions:
{{- range regexFindAll `[^,(]+(\(.*?\)\s*)?` $selector -1 }}
  - key: {{ regexFind $key . | quote }}
  {{- if contains "(" . }}
    operator: {{ ternary "NotIn" "In" (regexMatch `\snotin\s*\(` .) }}
    values: {{ regexFind `\(.*\)` . | trimAll "()" | nospace | splitList "," | toJson }}
  {{- else if contains "=" . }}
    operator: {{ ternary "NotIn" "In" (contains "!=" .) }}
    values: [{{ splitList "=" . | last | trim | quote }}]
  {{- else }}
    operator: {{ ternary "DoesNotExist" "Exists" (contains "!" .) }}
  {{- end }}
{{- end }}
{{- end -}}
