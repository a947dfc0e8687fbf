# The event and replay ports give the token ids of every prompt to whoever connects.
#
# A selected pod refuses whatever no rule allows, and every rule opens what it names. So these policies let in
# only kvindex, and the pods of this namespace to which you give the label kvindex/client: "true".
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
      # Rank r adds r to the event and replay ports. Over HTTP, kvindex asks for those ports, the model and
      # token ids.
      ports:
        - {port: 5557, endPort: 5756}
        - {port: 8000}
    - from:
        - podSelector:
            matchLabels: {kvindex/client: "true"}
      ports:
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
        # A new replica asks another for its snapshot.
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvindex}
        - podSelector:
            matchLabels: {kvindex/client: "true"}
      ports:
        - {port: 8080}
