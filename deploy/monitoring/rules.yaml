groups:
  - name: roiserve.records
    rules:
      - record: model:roiserve_requests:rate5m
        expr: sum by (job, model) (rate(roiserve_requests_total[5m]))
      - record: model:roiserve_errors:ratio5m
        expr: |
          sum by (job, model) (rate(roiserve_requests_total{code=~"INTERNAL|UNAVAILABLE"}[5m]))
          / model:roiserve_requests:rate5m
      - record: model:roiserve_shed:ratio5m
        expr: |
          sum by (job, model) (
            rate(roiserve_refusals_total{reason=~"queue_full|upload_shed|deadline|out_of_memory"}[5m])
          ) / model:roiserve_requests:rate5m
      - record: model:roiserve_request_duration_seconds:p95_5m
        expr: |
          histogram_quantile(0.95,
            sum by (job, model, le) (rate(roiserve_request_duration_seconds_bucket[5m])))
      - record: job:roiserve_engine_busy:ratio5m
        expr: avg by (job) (rate(roiserve_engine_busy_seconds_total[5m]))

  - name: roiserve.alerts
    rules:
      - alert: RoiserveSlow
        expr: model:roiserve_request_duration_seconds:p95_5m > 2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} takes over 2 seconds at the 95th percentile."
          action: Find the largest stage on the dashboard, and add replicas if it is the queue.
      - alert: RoiserveErrors
        expr: model:roiserve_errors:ratio5m > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} fails over 1% of its images."
          action: Read the server's log for the cause, and roll back if the digest has just changed.
      - alert: RoiserveSaturated
        expr: model:roiserve_shed:ratio5m > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} turns away over 1% of its images for want of capacity."
          action: Add replicas, since a longer queue would only add to the wait.
      - alert: RoiserveNotReady
        # The second part is a server that has no model at all.
        expr: |
          min by (job, instance) (roiserve_model_ready or up{job=~".*roiserve.*"}) == 0
          or max by (job, instance) (roiserve_build_info) unless on (job, instance) roiserve_model_ready
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has not been ready for 5 minutes."
          action: Read its log for a model that cannot load or a GPU that has failed.
      - alert: RoiserveAbsent
        expr: absent(roiserve_model_ready == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No server has been ready for 5 minutes.
          action: Check that the containers are running, and read the log of one that keeps ending.
      - alert: RoiserveReloadFailed
        expr: roiserve_model_stale == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot load the new files of {{ $labels.model }}."
          action: Mend or restore the folder, since the old version serves only until a restart.
