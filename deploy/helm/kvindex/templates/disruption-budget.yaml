{{- if .Values.disruptionBudget.enabled }}
{{- range $role := include "kvindex.roles" . | splitList " " }}
{{- $ofRole := list $ $role }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvindex.metadata" (dict "root" $ "name" (include "kvindex.nameOfRole" $ofRole)) | nindent 2 }}
spec:
  maxUnavailable: {{ int $.Values.disruptionBudget.maxUnavailable }}
  # Otherwise, replicas that are not ready, as while their store is away, would hold up the drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvindex.roleLabels" $ofRole | nindent 6 }}
{{- end }}
{{- end }}
