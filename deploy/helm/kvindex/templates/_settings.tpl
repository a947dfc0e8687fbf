{{/* What the containers are told: their flags, variables and ports. */}}

{{- define "kvindex.socket" }}/run/kvindex/tokenizer.sock{{ end -}}

{{/* A role's settings, as a map. Takes (list $ ROLE). */}}
{{- define "kvindex.settings" -}}
{{- $root := first . -}}
{{- $role := last . -}}
{{- $values := $root.Values -}}
{{- $all := set (deepCopy $values.settings) "host" (ternary "::" "0.0.0.0" $values.ipv6) -}}
{{- if $values.engines.discover -}}
  {{- $_ := set $all "k8s-selector" $values.engines.selector -}}
  {{- with $values.engines.namespace }}{{ $_ := set $all "k8s-namespace" . }}{{ end -}}
{{- end -}}
{{- if eq $role "score" -}}
  {{- $_ := unset $all "connect" -}}
{{- else -}}
  {{- with $values.events }}{{ if .enabled -}}
    {{- $_ := set $all "zmq-bind" (printf "tcp://%s:%d,ranks=%d" (ternary "[::]" "*" $values.ipv6) (int .port) (int .ranks)) -}}
  {{- end }}{{ end -}}
  {{- $resources := ternary $values.store.ingest.resources $values.resources (eq $role "ingest") -}}
  {{- with and (not (hasKey $all "max-blocks")) ($resources.limits).memory -}}
    {{- $_ := set $all "max-blocks" (include "kvindex.blocksThatFit" .) -}}
  {{- end -}}
{{- end -}}
{{- if eq $role "all" -}}
  {{- $_ := set $all "snapshot" "/var/lib/kvindex/snapshot" -}}
  {{- if $values.secrets.apiKey.key -}}
    {{- $peer := printf "%s://%s:%d" (include "kvindex.scheme" $root) (include "kvindex.host" $root) (int $all.port) -}}
    {{- $_ := set $all "snapshot-peer" $peer -}}
    {{- with and $values.tls.secretName $values.tls.caKey -}}
      {{- $_ := set $all "snapshot-peer-ca" (print "/etc/kvindex/tls/" .) -}}
    {{- end -}}
  {{- end -}}
{{- else -}}
  {{- $_ := set $all "role" $role -}}
  {{- with $values.store.url }}{{ $_ := set $all "store" . }}{{ end -}}
{{- end -}}
{{- if and $values.tokenizer.enabled (ne $role "ingest") -}}
  {{- $_ := set $all "tokenizer-socket" (include "kvindex.socket" .) -}}
{{- end -}}
{{- if $values.tls.secretName -}}
  {{- $_ := merge $all (dict "tls-cert" "/etc/kvindex/tls/tls.crt" "tls-key" "/etc/kvindex/tls/tls.key") -}}
{{- end -}}
{{- toYaml $all -}}
{{- end -}}

{{/*
The number that kvindex would choose for this memory limit, as in app/capacity.py. The chart gives it, since a sandboxed
runtime may hide the limit.
*/}}
{{- define "kvindex.blocksThatFit" -}}
{{- $units := dict "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- $bytes := mulf (trimSuffix $unit (toString .)) (get $units $unit | default 1) | int64 -}}
{{- min 100000000 (div (sub $bytes (min 1610612736 (div $bytes 2))) 100) -}}
{{- end -}}

{{/* A map of settings as a list of flags. `toJson` keeps a large number from becoming 2.5e+07. */}}
{{- define "kvindex.flags" -}}
{{- range $name, $given := . }}
{{- range ternary $given (list $given) (kindIs "slice" $given) }}
- {{ printf "--%s=%s" $name (ternary . (toJson .) (kindIs "string" .)) | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{/* A variable from an entry of `secrets`, unless that is left out. Takes (list $ VARIABLE ENTRY). */}}
{{- define "kvindex.secretVariable" -}}
{{- $values := (first .).Values -}}
{{- $entry := get $values.secrets (last .) -}}
{{- $isScraped := and (eq (last .) "readKey") $values.monitoring.serviceMonitor.enabled -}}
{{- if $entry.key }}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ $entry.name | default $values.secrets.name | quote }}
      key: {{ $entry.key | quote }}
      optional: {{ and $entry.optional (not $isScraped) }}
{{- end }}
{{- end -}}

{{/* The kvindex container's variables. */}}
{{- define "kvindex.variables" -}}
{{- range list "api" "score" "read" "engine" }}
{{- include "kvindex.secretVariable" (list $ (printf "KVINDEX_%s_KEY" (upper .)) (print . "Key")) }}
{{- end }}
{{- include "kvindex.secretVariable" (list $ "HF_TOKEN" "hfToken") }}
{{- with .Values.store.urlSecret }}{{ if .name }}
- name: KVINDEX_STORE
  valueFrom:
    secretKeyRef: {{ toJson . }}
{{- end }}{{ end }}
{{- end -}}

{{/* A role's ports, as a map from their names. Takes (list $ ROLE). */}}
{{- define "kvindex.ports" -}}
{{- $values := (first .).Values -}}
http: {{ int $values.settings.port }}
{{- with get $values.settings "grpc-port" }}
grpc: {{ int . }}
{{- end }}
{{- if and $values.events.enabled (ne (last .) "score") }}
{{- range until (int $values.events.ranks) }}
events-{{ . }}: {{ add $values.events.port . }}
{{- end }}
{{- end }}
{{- end -}}
