# docs/monitoring.md gives the cure for each.
groups:
  - name: kvindex
    rules:
      - alert: KvindexStoreDown
        expr: kvindex_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses scores, because its store cannot answer"}
      - alert: KvindexErrors
        expr: >-
          sum by (job) (rate(kvindex_request_seconds_count{status=~"5.."}[5m]))
          / sum by (job) (rate(kvindex_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: More than 1% of requests fail}
      - alert: KvindexNoWriter
        expr: sum by (job) (rate(kvindex_warnings_total{code="no_writer"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations: {summary: No ingest replica writes some pods' events}
      - alert: KvindexPodDown
        expr: max by (job, pod) (kvindex_stream_state{state="down"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} is unreachable or not ready, and scores 0"}
      - alert: KvindexPodPartial
        expr: max by (job, pod) (kvindex_stream_state{state="partial"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Some history of {{ $labels.pod }} is missing"}
      - alert: KvindexSharedTierPartial
        expr: max by (job, name) (kvindex_shared_tier_state{state="live"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Some history of the shared tier {{ $labels.name }} is missing"}
      - alert: KvindexReplayFailing
        expr: max by (job, pod) (increase(kvindex_stream_failed_replays_total[10m])) > 2
        labels: {severity: warning}
        annotations: {summary: "The replay socket of {{ $labels.pod }} does not answer"}
      - alert: KvindexEventsRejected
        expr: max by (job, pod, reason) (increase(kvindex_stream_rejected_total[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Events of {{ $labels.pod }} are skipped: {{ $labels.reason }}"}
      - alert: KvindexStrayMessages
        expr: increase(kvindex_stray_messages_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Messages belong to no stream: {{ $labels.reason }}"}
      - alert: KvindexLagging
        expr: kvindex_stream_lag_seconds > 2 or kvindex_store_lag_seconds > 2
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is more than 2 s behind its engines"}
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
        expr: max by (job, model) (kvindex_tokenizer_drift) == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Engines of {{ $labels.model }} tokenize otherwise than kvindex"}
      - alert: KvindexPromptsDiffer
        expr: >-
          sum by (job, pod) (increase(kvindex_feedback_total{verdict="prompt_differs"}[15m]))
          / (sum by (job, pod) (increase(kvindex_feedback_total[15m])) >= 20) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} counts other prompt tokens than kvindex"}
      - alert: KvindexPredictionsWrong
        expr: >-
          sum by (job, pod) (increase(kvindex_feedback_total{verdict=~"overstated|understated"}[15m]))
          / (sum by (job, pod) (increase(kvindex_feedback_total[15m])) >= 20) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} reports other cached tokens than kvindex predicts"}
      - alert: KvindexSnapshotFailing
        expr: increase(kvindex_snapshot_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot save its snapshot"}
      - alert: KvindexTaskFailing
        expr: increase(kvindex_task_restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has had to restart its task {{ $labels.task }}"}
      - alert: KvindexDiscoveryDown
        expr: kvindex_discovery_up == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot watch Kubernetes"}
