apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kvindex.metadata" (dict "root" .) | nindent 2 }}
automountServiceAccountToken: false
{{- if .Values.engines.discover }}
{{- $name := include "kvindex.nameAmongEngines" . }}
{{- $metadata := include "kvindex.metadata" (dict "root" . "name" $name "namespace" .Values.engines.namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "kvindex.name" . | quote }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
