# For `promtool test rules`. In each case the model "bad" is at fault, and "good" is nearly so.
rule_files: [../../deploy/monitoring/rules.yaml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - { series: 'roiserve_request_duration_seconds_bucket{model="bad", le="2"}', values: 0+90x20 }
      - { series: 'roiserve_request_duration_seconds_bucket{model="bad", le="3"}', values: 0+100x20 }
      - { series: 'roiserve_request_duration_seconds_bucket{model="bad", le="+Inf"}', values: 0+100x20 }
      - { series: 'roiserve_request_duration_seconds_bucket{model="good", le="2"}', values: 0+96x20 }
      - { series: 'roiserve_request_duration_seconds_bucket{model="good", le="3"}', values: 0+100x20 }
      - { series: 'roiserve_request_duration_seconds_bucket{model="good", le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - { alertname: RoiserveSlow, eval_time: 9m }
      - alertname: RoiserveSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { model: bad, severity: warning }
            exp_annotations:
              summary: bad takes over 2 seconds at the 95th percentile.
              action: Find the largest stage on the dashboard, and add replicas if it is the queue.

  - interval: 1m
    input_series:
      - { series: 'roiserve_requests_total{model="bad", code="OK"}', values: 0+960x20 }
      - { series: 'roiserve_requests_total{model="bad", code="INTERNAL"}', values: 0+20x20 }
      - { series: 'roiserve_requests_total{model="bad", code="RESOURCE_EXHAUSTED"}', values: 0+20x20 }
      - { series: 'roiserve_refusals_total{model="bad", reason="queue_full"}', values: 0+20x20 }
      - { series: 'roiserve_requests_total{model="good", code="OK"}', values: 0+500x20 }
      - { series: 'roiserve_requests_total{model="good", code="INTERNAL"}', values: 0+5x20 }
      - { series: 'roiserve_requests_total{model="good", code="INVALID_ARGUMENT"}', values: 0+500x20 }
      - { series: 'roiserve_refusals_total{model="good", reason="bad_image"}', values: 0+500x20 }
    alert_rule_test:
      - alertname: RoiserveErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: { model: bad, severity: critical }
            exp_annotations:
              summary: bad fails over 1% of its images.
              action: Read the server's log for the cause, and roll back if the digest has just changed.
      - alertname: RoiserveSaturated
        eval_time: 10m
        exp_alerts:
          - exp_labels: { model: bad, severity: warning }
            exp_annotations:
              summary: bad turns away over 1% of its images for want of capacity.
              action: Add replicas, since a longer queue would only add to the wait.

  - interval: 1m
    input_series:
      # One keeps crashing as it loads, one starts slowly and is later removed, and one is down.
      - series: 'roiserve_model_ready{job="roiserve", model="bad", instance="a"}'
        values: 0 stale 0 stale 0 stale 0 stale
      - { series: 'up{job="roiserve", instance="a"}', values: 1 0 1 0 1 0 1 0x13 }
      - { series: 'roiserve_model_ready{model="good", instance="b"}', values: 0 0 0 1x7 stale }
      - { series: 'up{job="roiserve", instance="c"}', values: 0x20 }
      # One has no model, and one is well.
      - { series: 'roiserve_build_info{job="roiserve", instance="e"}', values: 1x6 stale }
      - { series: 'up{job="roiserve", instance="e"}', values: 1x6 stale }
      - { series: 'roiserve_build_info{instance="b"}', values: 1x10 stale }
      - { series: 'up{job="other", instance="d"}', values: 0x20 }
      - { series: 'roiserve_model_stale{model="bad", instance="a"}', values: 0 1x19 }
      - { series: 'roiserve_model_stale{model="good", instance="b"}', values: 0 1 0x18 }
    alert_rule_test:
      - alertname: RoiserveNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: roiserve, instance: a, severity: critical }
            exp_annotations:
              summary: a has not been ready for 5 minutes.
              action: &not_ready Read its log for a model that cannot load or a GPU that has failed.
          - exp_labels: { job: roiserve, instance: c, severity: critical }
            exp_annotations: { summary: c has not been ready for 5 minutes., action: *not_ready }
          - exp_labels: { job: roiserve, instance: e, severity: critical }
            exp_annotations: { summary: e has not been ready for 5 minutes., action: *not_ready }
      - alertname: RoiserveReloadFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: { model: bad, instance: a, severity: warning }
            exp_annotations:
              summary: a cannot load the new files of bad.
              action: Mend or restore the folder, since the old version serves only until a restart.
      - { alertname: RoiserveAbsent, eval_time: 10m }
      - alertname: RoiserveAbsent
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No server has been ready for 5 minutes.
              action: Check that the containers are running, and read the log of one that keeps ending.
