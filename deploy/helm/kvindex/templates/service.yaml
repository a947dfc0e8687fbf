{{- range $role := include "kvindex.roles" . | splitList " " }}
{{- $ofRole := list $ $role }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvindex.metadata" (dict "root" $ "name" (include "kvindex.nameOfRole" $ofRole)) | nindent 2 }}
spec:
  {{- if $.Values.ipv6 }}
  ipFamilies: [IPv6]
  {{- end }}
  selector: {{- include "kvindex.roleLabels" $ofRole | nindent 4 }}
  ports:
    {{- range $name, $port := include "kvindex.ports" $ofRole | fromYaml }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}
{{- end }}
