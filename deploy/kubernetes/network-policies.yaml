# The event and replay ports give the token ids of every prompt to whoever connects.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvindex-engines
spec:
  podSelector:
    matchLabels: {kvindex/engine: "true"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvindex}
      # Rank r adds r to both ports.
      ports:
        - {port: 5557, endPort: 5756}
    # A selected pod refuses whatever no rule allows, so its HTTP port needs one.
    - ports:
        - {port: 8000}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvindex
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kvindex}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {}
      ports:
        - {port: 8080}
