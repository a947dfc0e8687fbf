apiVersion: v1
kind: ServiceAccount
metadata:
  name: kvindex
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kvindex
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kvindex
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kvindex}
subjects:
  - {kind: ServiceAccount, name: kvindex}
