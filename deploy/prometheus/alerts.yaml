# docs/monitoring.md gives the cure for each. Three patterns recur:
# - The replicas of one installation share a namespace, a job and any Helm release, so rules group by those.
# - Where the scrape adds a `pod` label of its own, ours arrives as `exported_pod`. label_replace puts it back.
# - increase() misses what a counter had counted before its first scrape. So a rule that must see a single burst
#   looks for the counter's earlier value. last_over_time finds that even if scrapes were failing at the time.
groups:
  - name: kvindex
    rules:
      # A target is ours if it has shown kvindex_info, or by its job's name if no scrape has ever worked.
      # ALERTS keeps the alert on after that day has passed.
      - alert: KvindexReplicaDown
        expr: >-
          up == 0 and on (namespace, job, instance)
          (last_over_time(kvindex_info[1d]) or up{job=~"(.*/)?kvindex"} or ALERTS{alertname="KvindexReplicaDown"})
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Prometheus cannot scrape {{ $labels.instance }}"}
      - alert: KvindexDown
        expr: >-
          group by (namespace, job, release) (
            last_over_time(kvindex_info[1d]) or ALERTS{alertname="KvindexReplicaDown"})
          unless group by (namespace, job, release) (kvindex_info)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No kvindex replica of the job {{ $labels.job }} answers"}
      # Ingest replicas keep KvindexDown quiet, but schedulers do not call them.
      - alert: KvindexNoScorer
        expr: >-
          group by (namespace, job, release) (last_over_time(kvindex_role_info{role="score"}[1d]))
          and group by (namespace, job, release) (kvindex_role_info)
          unless group by (namespace, job, release) (kvindex_role_info{role!="ingest"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Only ingest replicas of the job {{ $labels.job }} answer, and no scorer"}
      - alert: KvindexStoreDown
        expr: kvindex_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses scores, because its store cannot answer"}
      - alert: KvindexErrors
        expr: >-
          sum by (namespace, job, release) (rate(kvindex_request_seconds_count{status=~"5.."}[5m]))
          / sum by (namespace, job, release) (rate(kvindex_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: More than 1% of requests fail}
      - alert: KvindexNoWriter
        expr: sum by (namespace, job, release) (rate(kvindex_warnings_total{code="no_writer"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations: {summary: No ingest replica writes some pods' events}
      - alert: KvindexPodDown
        expr: >-
          max by (namespace, job, release, pod) (
            label_replace(kvindex_stream_state{state="down"} == 1, "pod", "$1", "exported_pod", "(.+)"))
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} is unreachable or not ready, and scores 0"}
      - alert: KvindexPodPartial
        expr: >-
          max by (namespace, job, release, pod) (
            label_replace(kvindex_stream_state{state="partial"} == 1, "pod", "$1", "exported_pod", "(.+)"))
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Some history of {{ $labels.pod }} is missing"}
      - alert: KvindexSharedTierPartial
        expr: max by (namespace, job, release, name) (kvindex_shared_tier_state{state="live"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Some history of the shared tier {{ $labels.name }} is missing"}
      - alert: KvindexReplayFailing
        expr: >-
          max by (namespace, job, release, pod) (label_replace(
            increase(kvindex_stream_failed_replays_total[10m]) > 2, "pod", "$1", "exported_pod", "(.+)"))
          or max by (namespace, job, release, pod) (label_replace(
            kvindex_stream_failed_replays_total > 2, "pod", "$1", "exported_pod", "(.+)"))
          unless max by (namespace, job, release, pod) (label_replace(
            last_over_time(kvindex_stream_failed_replays_total[1h] offset 10m), "pod", "$1", "exported_pod", "(.+)"))
        labels: {severity: warning}
        annotations: {summary: "The replay socket of {{ $labels.pod }} does not answer"}
      # A new replica takes over a stream's counts from the store or a snapshot. The second half leaves those out.
      - alert: KvindexEventsRejected
        expr: >-
          max by (namespace, job, release, pod, reason) (label_replace(
            kvindex_stream_rejected_total > 0
            unless kvindex_stream_rejected_total == last_over_time(kvindex_stream_rejected_total[1h] offset 10m),
            "pod", "$1", "exported_pod", "(.+)"))
          unless max by (namespace, job, release, pod, reason) (label_replace(
            kvindex_stream_rejected_total, "pod", "$1", "exported_pod", "(.+)"))
          == max by (namespace, job, release, pod, reason) (label_replace(
            last_over_time(kvindex_stream_rejected_total[1h] offset 10m), "pod", "$1", "exported_pod", "(.+)"))
        labels: {severity: warning}
        annotations: {summary: "Events of {{ $labels.pod }} are skipped: {{ $labels.reason }}"}
      - alert: KvindexStrayMessages
        expr: >-
          kvindex_stray_messages_total > 0
          unless kvindex_stray_messages_total == last_over_time(kvindex_stray_messages_total[1h] offset 10m)
        labels: {severity: warning}
        annotations: {summary: "Messages belong to no stream: {{ $labels.reason }}"}
      # A stream's lag is that of its last batch, so it counts only while batches keep coming.
      - alert: KvindexLagging
        expr: >-
          max by (namespace, job, release, pod) (label_replace(
            kvindex_stream_lag_seconds > 2 and increase(kvindex_stream_messages_total[4m]) > 0,
            "pod", "$1", "exported_pod", "(.+)"))
          or max by (namespace, job, release, instance) (kvindex_store_lag_seconds > 2)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if $labels.pod }}Events of {{ $labels.pod }} are read{{ else }}Changes at {{ $labels.instance }}
            are written{{ end }} more than 2 s late
      - alert: KvindexBacklog
        expr: max_over_time(kvindex_ingest_backlog_seconds[1m]) > 1
        for: 3m
        labels: {severity: warning}
        annotations: {summary: "Events wait over 1 s at {{ $labels.instance }}, so answers are not exact"}
      - alert: KvindexShedding
        expr: rate(kvindex_shed_requests_total[2m]) > 0
        for: 3m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} refuses requests to keep up with events"}
      - alert: KvindexLoopDelayed
        expr: rate(kvindex_loop_delay_seconds_sum[5m]) / rate(kvindex_loop_delay_seconds_count[5m]) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Work waits over 10 ms for the event loop of {{ $labels.instance }}"}
      - alert: KvindexNearlyFull
        expr: kvindex_entries / kvindex_max_entries > 0.9
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is near --max-blocks"}
      - alert: KvindexTokenizerDrift
        expr: max by (namespace, job, release, model) (kvindex_tokenizer_drift) == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Engines of {{ $labels.model }} tokenize otherwise than kvindex"}
      - alert: KvindexPromptsDiffer
        expr: >-
          sum by (namespace, job, release, pod) (label_replace(
            (kvindex_feedback_total{verdict="prompt_differs"} unless last_over_time(kvindex_feedback_total[1h] offset 15m))
            or increase(kvindex_feedback_total{verdict="prompt_differs"}[15m]),
            "pod", "$1", "exported_pod", "(.+)"))
          / (sum by (namespace, job, release, pod) (label_replace(
            (kvindex_feedback_total unless last_over_time(kvindex_feedback_total[1h] offset 15m))
            or increase(kvindex_feedback_total[15m]),
            "pod", "$1", "exported_pod", "(.+)")) >= 20) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} counts other prompt tokens than kvindex"}
      - alert: KvindexPredictionsWrong
        expr: >-
          sum by (namespace, job, release, pod) (label_replace(
            (kvindex_feedback_total{verdict=~"overstated|understated"} unless last_over_time(kvindex_feedback_total[1h] offset 15m))
            or increase(kvindex_feedback_total{verdict=~"overstated|understated"}[15m]),
            "pod", "$1", "exported_pod", "(.+)"))
          / (sum by (namespace, job, release, pod) (label_replace(
            (kvindex_feedback_total unless last_over_time(kvindex_feedback_total[1h] offset 15m))
            or increase(kvindex_feedback_total[15m]),
            "pod", "$1", "exported_pod", "(.+)")) >= 20) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} reports other cached tokens than kvindex predicts"}
      - alert: KvindexSnapshotFailing
        expr: >-
          kvindex_snapshot_failures_total > 0
          unless kvindex_snapshot_failures_total == last_over_time(kvindex_snapshot_failures_total[1h] offset 10m)
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot save its snapshot"}
      - alert: KvindexTaskFailing
        expr: >-
          kvindex_task_restarts_total > 0
          unless kvindex_task_restarts_total == last_over_time(kvindex_task_restarts_total[1h] offset 10m)
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has had to restart its task {{ $labels.task }}"}
      - alert: KvindexDiscoveryDown
        expr: kvindex_discovery_up == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot watch Kubernetes"}
