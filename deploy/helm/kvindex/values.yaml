# docs/kubernetes.md explains these values by task. A name that is not listed here is refused.

image:
  # No image is published. Build one from the repository's Dockerfile, and push it to your registry.
  repository: kvindex
  # By default, the chart's appVersion. To pin a digest, write TAG@sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets for a private registry.
  pullSecrets: []

# The name of the Deployment and the Service. By default it is the release's, with "-kvindex" added if it lacks that word.
fullnameOverride: ""

# The replicas that answer scores. Without a store, each follows every engine and keeps its own index.
replicas: 1
# Unless settings.max-blocks is given, the index may grow to what fits in this memory limit.
resources:
  requests: {cpu: 1, memory: 2Gi}
  limits: {memory: 4Gi}

# Any setting of `kvindex serve`, named as its flag without the leading dashes. A repeatable one takes a list:
#   alias: [llama=meta-llama/Llama-3.1-8B-Instruct]
# Those that the chart derives from other values are refused here: host, the keys, tls-cert, tls-key, k8s-selector,
# k8s-namespace, zmq-bind, snapshot, snapshot-peer, snapshot-peer-ca, store, role and tokenizer-socket.
settings:
  # The Service has this port too, and grpc-port if you set that.
  port: 8080
  # A pod's grace period is 50 seconds more than this.
  drain-seconds: 10
  log-format: json

# Keys and tokens come from Secrets that you create. Each entry has these fields:
#   key       its name within the Secret; "" leaves it out
#   optional  whether the pod starts if the Secret lacks it
#   name      another Secret, for this entry alone
secrets:
  name: kvindex
  apiKey: {key: api-key, optional: false}
  scoreKey: {key: score-key, optional: true}
  readKey: {key: read-key, optional: true}
  # The engines' own API key.
  engineKey: {key: engine-key, optional: true}
  # For gated tokenizers on Hugging Face.
  hfToken: {key: hf-token, optional: true}

engines:
  # Whether to watch the engines' pods and connect to each. This lets kvindex list and watch pods in their namespace.
  discover: true
  # Their labels, written as for `kubectl get pods -l`. The network policies use it too.
  selector: kvindex/engine=true
  # By default, the release's.
  namespace: ""

# For engines that connect to kvindex, at tcp://kvindex:5557, or with a store at tcp://kvindex-ingest:5557.
events:
  enabled: false
  port: 5557
  # An engine's data-parallel ranks. Rank r adds r to the port.
  ranks: 1

# Give a Valkey or Redis to keep one index for all replicas. The chart then runs ingest replicas and scorers.
store:
  # Its URL, if that has no password.
  url: ""
  # Otherwise, the Secret that holds the URL.
  urlSecret: {name: "", key: url}
  ingest:
    # One writes each engine's events, and another stands by.
    replicas: 2
    resources:
      requests: {cpu: 1, memory: 2Gi}
      limits: {memory: 4Gi}

# The sidecar that tokenizes for a replica that scores. Without it, kvindex tokenizes in its own process.
# It gets the log's and the tokenizer's limits from `settings`.
tokenizer:
  enabled: true
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
  extraArgs: []
  # For example, HF_ENDPOINT or HTTPS_PROXY.
  extraEnv: []
  extraVolumeMounts: []

tls:
  # A Secret of the type kubernetes.io/tls, whose certificate is valid for SERVICE.NAMESPACE.svc.
  secretName: ""
  # The authority's entry in that Secret, or "" for a public one. Prometheus checks the certificate with it, and so
  # does a replica that fetches another's snapshot.
  caKey: ca.crt

# Listen on IPv6, and not on IPv4. Set it if the pods' first address is IPv6.
ipv6: false

# A pod that a policy selects refuses every connection that no rule allows. Peers, ports and rules are written as in a
# NetworkPolicy, and a list that you give replaces the default.
networkPolicy:
  # Who may call kvindex, such as the scheduler and Prometheus.
  kvindex:
    enabled: true
    clients:
      - podSelector:
          matchLabels: {kvindex/client: "true"}
    extraRules: []
  # The engines' event and replay ports give the token ids of every prompt to whoever connects. This policy closes
  # them to outsiders. It also cuts off every caller of the engines that `clients` does not name.
  engines:
    enabled: true
    # kvindex may reach these. They must include the replay ports, and every rank's.
    eventPorts:
      - {port: 5556, endPort: 5756}
    # kvindex and the clients may reach these.
    httpPorts:
      - {port: 8000, endPort: 8015}
      - {port: 30000}
    # Who may call the engines, such as the gateway, the scheduler and Prometheus. A peer without a
    # namespaceSelector is looked for in the engines' namespace.
    clients:
      - podSelector:
          matchLabels: {kvindex/client: "true"}
    # Whether engines may reach each other on every port, as KV transfer needs.
    betweenEngines: true
    extraRules: []

# How many replicas of each role a node drain may evict at once. It cannot be 0, so it never holds up a drain for good.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

monitoring:
  # This and prometheusRule need the Prometheus Operator. Give them the labels that your Prometheus selects.
  serviceMonitor:
    enabled: false
    labels: {}
    interval: 30s
    # Prometheus sends secrets.readKey. While that holds several keys, name an entry of the same Secret that holds one.
    key: ""
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap with the dashboard, labelled for Grafana's sidecar.
  grafanaDashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# For the kvindex container of every role.
extraArgs: []
extraEnv: []
extraVolumeMounts: []

# For every pod. The security contexts meet the restricted Pod Security Standard.
extraVolumes: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
