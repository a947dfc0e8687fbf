{{- range $role := include "kvindex.roles" . | splitList " " }}
{{- with $ }}
{{- $ofRole := list $ $role }}
{{- $size := ternary .Values.store.ingest .Values (eq $role "ingest") }}
{{- $settings := include "kvindex.settings" $ofRole | fromYaml }}
{{- $hasSidecar := hasKey $settings "tokenizer-socket" }}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- $image := printf "%s:%v" .Values.image.repository (ternary $tag (int64 $tag) (kindIs "string" $tag)) }}
{{- $scheme := include "kvindex.scheme" . | upper }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvindex.metadata" (dict "root" . "name" (include "kvindex.nameOfRole" $ofRole)) | nindent 2 }}
spec:
  replicas: {{ int $size.replicas }}
  strategy:
    # An old replica stays until a new one has its snapshot, or stands by for its engines.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "kvindex.roleLabels" $ofRole | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "kvindex.roleLabels" $ofRole | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "kvindex.name" . | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add 50 (get $settings "drain-seconds" | default 0 | ceil) }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $name, $value := pick .Values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- if $value }}{{ dict $name $value | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kvindex.roleLabels" $ofRole | nindent 14 }}
      {{- if $hasSidecar }}
      initContainers:
        - name: tokenizer
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          restartPolicy: Always
          args:
            - tokenizer-server
            - --socket={{ include "kvindex.socket" . }}
            {{- with pick $settings "log-level" "log-format" "max-tokenizers" "max-tokenizer-queue" "tokenizer-cache-bytes" "max-body-bytes" "max-buffered-bytes" }}
            {{- include "kvindex.flags" . | trim | nindent 12 }}
            {{- end }}
            {{- with .Values.tokenizer.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- $token := include "kvindex.secretVariable" (list $ "HF_TOKEN" "hfToken") | fromYamlArray }}
          {{- with concat $token .Values.tokenizer.extraEnv }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          startupProbe:
            exec:
              command:
                - python
                - -c
                - import socket; socket.socket(socket.AF_UNIX).connect('{{ include "kvindex.socket" . }}')
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          resources: {{- toYaml .Values.tokenizer.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /run/kvindex}
            - {name: tokenizers, mountPath: /var/lib/kvindex}
            - {name: tmp, mountPath: /tmp, subPath: tokenizer}
            {{- with .Values.tokenizer.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      {{- end }}
      containers:
        - name: kvindex
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- include "kvindex.flags" $settings | trim | nindent 12 }}
            {{- with .Values.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with concat (include "kvindex.variables" . | fromYamlArray) .Values.extraEnv }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            {{- range $name, $port := include "kvindex.ports" $ofRole | fromYaml }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          # HTTP does not answer while a snapshot loads.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{- toYaml $size.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/kvindex}
            - {name: tmp, mountPath: /tmp, subPath: kvindex}
            {{- if $hasSidecar }}
            - {name: socket, mountPath: /run/kvindex}
            {{- end }}
            {{- if .Values.engines.discover }}
            - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/kvindex/tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- if $hasSidecar }}
        - {name: socket, emptyDir: {}}
        - {name: tokenizers, emptyDir: {}}
        {{- end }}
        {{- if .Values.engines.discover }}
        # Mounted by hand, to keep the token from the sidecar, which runs downloaded chat templates.
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
        {{- end }}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
{{- end }}
