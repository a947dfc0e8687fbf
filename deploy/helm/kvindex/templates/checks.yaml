{{- /* Refuses values that do not go together. values.schema.json checks each one alone. */ -}}
{{- $hasStore := include "kvindex.hasStore" . -}}
{{- $reader := list $ (ternary "ingest" "all" (eq $hasStore "true")) -}}
{{- $settings := include "kvindex.settings" $reader | fromYaml -}}
{{- $secrets := .Values.secrets -}}

{{- if and .Values.store.url .Values.store.urlSecret.name -}}
  {{- fail "store.url and store.urlSecret.name both give the store; keep one" -}}
{{- end -}}
{{- if regexMatch "@|password=" .Values.store.url -}}
  {{- fail "store.url has a login, which anyone who can read the pods would see; put the URL in store.urlSecret" -}}
{{- end -}}
{{- if and .Values.store.url (not (regexMatch `^((redis|valkey)s?(\+sentinel)?|unix)://.` .Values.store.url)) -}}
  {{- fail "store.url is not of the form valkey://HOST:PORT" -}}
{{- end -}}
{{- if and (not $hasStore) (gt (int .Values.replicas) 1) -}}
  {{- if .Values.events.enabled -}}
    {{- fail "events.enabled needs replicas: 1 or a store, since an engine that connects reaches only one replica" -}}
  {{- end -}}
  {{- if not $secrets.apiKey.key -}}
    {{- fail "replicas above 1 need secrets.apiKey or a store, since only that key fetches a replica's snapshot" -}}
  {{- end -}}
{{- end -}}
{{- with .Values.monitoring.serviceMonitor -}}
  {{- if and .enabled (not $secrets.readKey.key) (or .key $secrets.apiKey.key $secrets.scoreKey.key) -}}
    {{- fail "monitoring.serviceMonitor needs secrets.readKey, since kvindex asks for a key" -}}
  {{- end -}}
{{- end -}}

{{- /* Settings that would stop kvindex at its start, or do nothing. */ -}}
{{- $needs := dict "record-as" "record" "record-max-bytes" "record" "sidecar-seconds" "tokenizer-socket" -}}
{{- range list "k8s-http-port" "k8s-events-port" "k8s-ranks" "k8s-model" }}{{ $_ := set $needs . "k8s-selector" }}{{ end -}}
{{- $_ := merge $needs (dict "store-prefix" "role" "lease-seconds" "role" "snapshot-seconds" "snapshot") -}}
{{- $givenBy := dict "record" "settings.record" "tokenizer-socket" "tokenizer.enabled" "k8s-selector" "engines.discover" -}}
{{- $_ = merge $givenBy (dict "role" "store.url or store.urlSecret" "snapshot" "the index to be in memory, with no store") -}}
{{- $scorer := include "kvindex.settings" (list $ (include "kvindex.roles" . | splitList " " | first)) | fromYaml -}}
{{- range $name, $needed := $needs -}}
  {{- if and (hasKey $scorer $name) (not (hasKey $scorer $needed)) -}}
    {{- fail (printf "settings.%s needs %s" $name (get $givenBy $needed)) -}}
  {{- end -}}
{{- end -}}
{{- with get $settings "max-buffered-bytes" -}}
  {{- if lt (int64 .) (get $settings "max-body-bytes" | default 67108864 | int64) -}}
    {{- fail "settings.max-buffered-bytes has no room for one body of settings.max-body-bytes" -}}
  {{- end -}}
{{- end -}}
{{- with get $settings "record" -}}
  {{- $folder := print (clean .) "/" -}}
  {{- $isWritable := or (hasPrefix "/var/lib/kvindex/" $folder) (hasPrefix "/tmp/" $folder) -}}
  {{- range $.Values.extraVolumeMounts -}}
    {{- $isWritable = or $isWritable (hasPrefix (print (clean .mountPath) "/") $folder) -}}
  {{- end -}}
  {{- if not $isWritable -}}
    {{- fail "settings.record must be a folder in /var/lib/kvindex, or in one of extraVolumeMounts" -}}
  {{- end -}}
{{- end -}}
{{- $ports := include "kvindex.ports" $reader | fromYaml | values -}}
{{- if or (ne (len $ports) (len (uniq $ports))) (gt (add .Values.events.port .Values.events.ranks) 65536) -}}
  {{- fail "settings.port, settings.grpc-port and events.port, with its ranks, need ports of their own, up to 65535" -}}
{{- end -}}

{{- /* Of two that give one setting, one would lose without a word. */ -}}
{{- $taken := list -}}
{{- range keys $settings $scorer }}{{ $taken = append $taken (print "KVINDEX_" (upper . | replace "-" "_")) }}{{ end -}}
{{- range include "kvindex.variables" . | fromYamlArray }}{{ $taken = append $taken .name }}{{ end -}}
{{- range .Values.extraEnv -}}
  {{- if has .name $taken -}}
    {{- fail (printf "extraEnv has %s, which the chart already gives; use its own value, such as one in settings or secrets" .name) -}}
  {{- end -}}
{{- end -}}

{{- /* The engines' policy must let kvindex reach the ports that it is told of, and keep clients from the events. */ -}}
{{- with .Values.networkPolicy.engines -}}
  {{- range $http := .httpPorts -}}
    {{- range $.Values.networkPolicy.engines.eventPorts -}}
      {{- if le (max .port $http.port) (min (.endPort | default .port) ($http.endPort | default $http.port)) -}}
        {{- fail "networkPolicy.engines.httpPorts overlaps eventPorts, which would let clients read prompts" -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- range concat .eventPorts .httpPorts -}}
    {{- if and .endPort (lt (int .endPort) (int .port)) -}}
      {{- fail (printf "networkPolicy.engines has the endPort %d, below its port" (int .endPort)) -}}
    {{- end -}}
  {{- end -}}
  {{- if .enabled -}}
    {{- $ranks := get $settings "k8s-ranks" | default $.Values.events.ranks | int -}}
    {{- range $name, $list := dict "k8s-http-port" "httpPorts" "k8s-events-port" "eventPorts" "replay-port" "eventPorts" -}}
      {{- if hasKey $settings $name -}}
        {{- range $rank := until (ternary $ranks 1 (eq $list "eventPorts")) -}}
          {{- $port := add (get $settings $name) $rank -}}
          {{- $isOpen := false -}}
          {{- range get $.Values.networkPolicy.engines $list -}}
            {{- $isOpen = or $isOpen (and (le (int64 .port) $port) (le $port (.endPort | default .port | int64))) -}}
          {{- end -}}
          {{- if not $isOpen -}}
            {{- fail (printf "settings.%s needs the port %d in networkPolicy.engines.%s" $name $port $list) -}}
          {{- end -}}
        {{- end -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
