"""What tells an operator how the service fares: metrics, logs, traces, drift, feedback and the doctor."""
