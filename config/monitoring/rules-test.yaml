# promtool test rules rules-test.yaml
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="namegate",instance="a"}', values: 0x30 }
      - { series: 'up{job="namegate",instance="b"}', values: 1x30 }
    alert_rule_test:
      - { alertname: NamegateDown, eval_time: 0m }
      - alertname: NamegateDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: critical }
            exp_annotations: { summary: a cannot be scraped }

  - interval: 1m
    input_series:
      - { series: 'namegate_serving{job="namegate",instance="a"}', values: 0x30 }
      - { series: 'namegate_serving{job="namegate",instance="b"}', values: 1x30 }
    alert_rule_test:
      - { alertname: NamegateNotServing, eval_time: 0m }
      - alertname: NamegateNotServing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: critical }
            exp_annotations: { summary: a is not serving }

  - interval: 1m
    input_series:
      - { series: 'namegate_gated_tenants{job="namegate",instance="a",by="apply"}', values: 1x30 }
      - { series: 'namegate_gated_tenants{job="namegate",instance="b",by="hand"}', values: 1x30 }
    alert_rule_test:
      - { alertname: NamegateGated, eval_time: 0m }
      - alertname: NamegateGated
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: critical, by: apply }
            exp_annotations: { summary: a has gated tenants after a failed apply }

  - interval: 1m
    input_series:
      - { series: 'namegate_state_saved{job="namegate",instance="a"}', values: 0x30 }
      - { series: 'namegate_state_saved{job="namegate",instance="b"}', values: 1x30 }
    alert_rule_test:
      - { alertname: NamegateStateNotSaved, eval_time: 0m }
      - alertname: NamegateStateNotSaved
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: critical }
            exp_annotations: { summary: a holds gates that are not on disk }

  - interval: 1m
    input_series:
      - { series: 'namegate_build_info{job="namegate",instance="a"}', values: 1x30 }
      - { series: 'namegate_build_info{job="namegate",instance="b"}', values: 1x30 }
      - { series: 'namegate_rules_version{job="namegate",instance="a"}', values: 6x30 }
      - { series: 'namegate_rules_version{job="namegate",instance="b"}', values: 7x30 }
    alert_rule_test:
      - { alertname: NamegateRulesStale, eval_time: 0m }
      - alertname: NamegateRulesStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: a serves an older version than other nodes }

  - interval: 1m
    input_series:
      - { series: 'namegate_build_info{job="namegate",instance="a"}', values: 1x30 }
      - { series: 'namegate_build_info{job="namegate",instance="b"}', values: 1x30 }
      - { series: 'namegate_build_info{job="namegate",instance="c"}', values: 1x30 }
      - { series: 'namegate_rules_info{job="namegate",instance="a",digest="x"}', values: 1x30 }
      - { series: 'namegate_rules_info{job="namegate",instance="b",digest="y"}', values: 1x30 }
      - { series: 'namegate_rules_info{job="namegate",instance="c",digest="y"}', values: 1x30 }
    alert_rule_test:
      - { alertname: NamegateDigestDiffers, eval_time: 0m }
      - alertname: NamegateDigestDiffers
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning, digest: x }
            exp_annotations: { summary: a serves other rules than most nodes }

  - interval: 1m
    input_series:
      - { series: 'namegate_last_apply_failed{job="namegate",instance="a"}', values: 1x30 }
      - { series: 'namegate_last_apply_failed{job="namegate",instance="b"}', values: 0x30 }
    alert_rule_test:
      - { alertname: NamegateApplyFailed, eval_time: 0m }
      - alertname: NamegateApplyFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: a did not take its last rule set }

  - interval: 1m
    input_series:
      - { series: 'namegate_pool_ready{job="namegate",instance="a",pool="p"}', values: 0x30 }
      - { series: 'namegate_pool_ready{job="namegate",instance="a",pool="q"}', values: 1x30 }
      - { series: 'namegate_pool_optional{job="namegate",instance="a",pool="q"}', values: 1x30 }
    alert_rule_test:
      - { alertname: NamegatePoolNotReady, eval_time: 0m }
      - alertname: NamegatePoolNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: critical, pool: p }
            exp_annotations: { summary: a cannot verify a pool }

  - interval: 1m
    input_series:
      - { series: 'namegate_pool_ready{job="namegate",instance="a",pool="p"}', values: 0x30 }
      - { series: 'namegate_pool_optional{job="namegate",instance="a",pool="p"}', values: 1x30 }
      - { series: 'namegate_queries_total{job="namegate",instance="a",outcome="failed",reason="timeout"}', values: 0+600x30 }
      - { series: 'namegate_optional_pool_failures_total{job="namegate",instance="a"}', values: 0+600x30 }
    alert_rule_test:
      - { alertname: NamegatePoolNotReady, eval_time: 20m }
      - { alertname: NamegateQueriesFailing, eval_time: 20m }
      - alertname: NamegateOptionalPoolNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning, pool: p }
            exp_annotations: { summary: "a cannot verify the optional pool p" }

  - interval: 1m
    input_series:
      - { series: 'namegate_backend_response_duration_seconds_bucket{job="namegate",instance="a",backend="slow",le="0.1"}', values: 0+10x30 }
      - { series: 'namegate_backend_response_duration_seconds_count{job="namegate",instance="a",backend="slow"}', values: 0+60x30 }
      - { series: 'namegate_backend_response_duration_seconds_bucket{job="namegate",instance="a",backend="fast",le="0.1"}', values: 0+50x30 }
      - { series: 'namegate_backend_response_duration_seconds_count{job="namegate",instance="a",backend="fast"}', values: 0+60x30 }
    alert_rule_test:
      - alertname: NamegateBackendSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning, backend: slow }
            exp_annotations: { summary: "a waits over 100 ms for most replies of slow" }

  - interval: 1m
    input_series:
      - { series: 'namegate_backend_responses_total{job="namegate",instance="a",backend="silent",rcode="SERVFAIL"}', values: 0x30 }
      - { series: 'namegate_backend_unanswered_total{job="namegate",instance="a",backend="silent"}', values: 0+60x30 }
      - { series: 'namegate_backend_responses_total{job="namegate",instance="a",backend="good",rcode="SERVFAIL"}', values: 0+6x30 }
      - { series: 'namegate_backend_responses_total{job="namegate",instance="a",backend="good",rcode="NXDOMAIN"}', values: 0+60x30 }
      - { series: 'namegate_backend_unanswered_total{job="namegate",instance="a",backend="good"}', values: 0x30 }
    alert_rule_test:
      - alertname: NamegateBackendFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning, backend: silent }
            exp_annotations: { summary: "a sees silent fail over 25% of its queries" }

  - interval: 1m
    input_series:
      - { series: 'namegate_responses_total{job="namegate",instance="a",rcode="SERVFAIL"}', values: 0+60x30 }
      - { series: 'namegate_responses_total{job="namegate",instance="a",rcode="NOERROR"}', values: 0+600x30 }
      - { series: 'namegate_responses_total{job="namegate",instance="b",rcode="SERVFAIL"}', values: 0+6x30 }
      - { series: 'namegate_responses_total{job="namegate",instance="b",rcode="NXDOMAIN"}', values: 0+600x30 }
    alert_rule_test:
      - alertname: NamegateServfail
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: "a gives SERVFAIL to over 5% of queries" }

  - interval: 1m
    input_series:
      - { series: 'namegate_queries_total{job="namegate",instance="a",outcome="failed",reason="in_flight_limit"}', values: 0+600x30 }
    alert_rule_test:
      - { alertname: NamegateQueriesFailing, eval_time: 20m }
      - alertname: NamegateTenantOverLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: "a has a tenant that is over its limits" }

  - interval: 1m
    input_series:
      - { series: 'namegate_certificate_expiry_timestamp_seconds{job="namegate",instance="a",certificate="old"}', values: 60x30 }
      - { series: 'namegate_certificate_expiry_timestamp_seconds{job="namegate",instance="a",certificate="soon"}', values: 864000x30 }
      - { series: 'namegate_certificate_expiry_timestamp_seconds{job="namegate",instance="a",certificate="good"}', values: 8640000x30 }
      - { series: 'namegate_certificate_reload_failed{job="namegate",instance="a"}', values: 1x30 }
      - { series: 'namegate_certificate_reload_failed{job="namegate",instance="b"}', values: 0x30 }
    alert_rule_test:
      - alertname: NamegateCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning, certificate: soon }
            exp_annotations: { summary: "a has a certificate that expires within 14 days: soon" }
      - alertname: NamegateCertificateExpired
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: critical, certificate: old }
            exp_annotations: { summary: "a serves an expired certificate: old" }
      - alertname: NamegateCertificateReloadFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: "a could not reload its certificates" }

  - interval: 1m
    input_series:
      - { series: 'namegate_query_log_entries_total{job="namegate",instance="a",result="dropped"}', values: 0+60x30 }
      - { series: 'namegate_query_log_entries_total{job="namegate",instance="b",result="written"}', values: 0+60x30 }
    alert_rule_test:
      - alertname: NamegateQueryLogDropping
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning, result: dropped }
            exp_annotations: { summary: "a loses entries of a query log" }

  - interval: 1m
    input_series:
      - { series: 'namegate_backends_down{job="namegate",instance="a"}', values: 1x30 }
      - { series: 'namegate_backends_down{job="namegate",instance="b"}', values: 0x30 }
    alert_rule_test:
      - { alertname: NamegateBackendDown, eval_time: 0m }
      - alertname: NamegateBackendDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: a has backends that fail their health check }

  - interval: 1m
    input_series:
      - { series: 'namegate_queries_total{job="namegate",instance="a",outcome="failed"}', values: 0+60x30 }
      - { series: 'namegate_queries_total{job="namegate",instance="a",outcome="answered"}', values: 0+600x30 }
      - { series: 'namegate_queries_total{job="namegate",instance="b",outcome="failed"}', values: 0+1x30 }
      - { series: 'namegate_queries_total{job="namegate",instance="b",outcome="answered"}', values: 0+600x30 }
    alert_rule_test:
      - { alertname: NamegateQueriesFailing, eval_time: 0m }
      - alertname: NamegateQueriesFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: critical }
            exp_annotations: { summary: a fails over 1% of queries }

  - interval: 1m
    input_series:
      - { series: 'namegate_query_duration_seconds_bucket{job="namegate",instance="a",le="0.5"}', values: 0+90x30 }
      - { series: 'namegate_query_duration_seconds_bucket{job="namegate",instance="a",le="1"}', values: 0+100x30 }
      - { series: 'namegate_query_duration_seconds_bucket{job="namegate",instance="a",le="+Inf"}', values: 0+100x30 }
    alert_rule_test:
      - { alertname: NamegateSlow, eval_time: 0m }
      - alertname: NamegateSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: a takes over 0.5 s for 1% of queries }

  - interval: 1m
    input_series:
      - { series: 'namegate_kernel_drops_total{job="namegate",instance="a"}', values: 0+600x30 }
      - { series: 'namegate_unsent_replies_total{job="namegate",instance="a"}', values: 0x30 }
    alert_rule_test:
      - { alertname: NamegateDropping, eval_time: 0m }
      - alertname: NamegateDropping
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: a drops datagrams }

  - interval: 1m
    input_series:
      - { series: 'namegate_clients_shed_total{job="namegate",instance="a",reason="limit"}', values: 0+600x30 }
      - { series: 'namegate_clients_shed_total{job="namegate",instance="a",reason="handshake"}', values: 0+600x30 }
    alert_rule_test:
      - { alertname: NamegateShedding, eval_time: 0m }
      - alertname: NamegateShedding
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning, reason: limit }
            exp_annotations: { summary: a turns connections away }

  - interval: 1m
    input_series:
      - { series: 'namegate_policy_failures_total{job="namegate",instance="a",tenant="t",policy="p",kind="fuel"}', values: 0+60x30 }
    alert_rule_test:
      - { alertname: NamegatePolicyFailing, eval_time: 0m }
      - alertname: NamegatePolicyFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning, tenant: t, policy: p }
            exp_annotations: { summary: a has a policy that keeps failing }

  - interval: 1m
    input_series:
      - { series: 'namegate_backend_set_aside{job="namegate",instance="a",pool="p",backend="127.0.0.1:5301"}', values: 1x30 }
      - { series: 'namegate_backend_set_aside{job="namegate",instance="a",pool="p",backend="127.0.0.1:5302"}', values: 0x30 }
    alert_rule_test:
      - { alertname: NamegateBackendSetAside, eval_time: 0m }
      - alertname: NamegateBackendSetAside
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning, pool: p, backend: "127.0.0.1:5301" }
            exp_annotations: { summary: "a has set 127.0.0.1:5301 aside in pool p" }

  # b is a canary, d is stale, and e is in another fleet.
  - interval: 1m
    input_series:
      - { series: 'namegate_build_info{job="namegate",instance="a"}', values: 1x30 }
      - { series: 'namegate_fleet_info{job="namegate",instance="a",fleet="edge"}', values: 1x30 }
      - { series: 'namegate_fleet_canary{job="namegate",instance="a"}', values: 0x30 }
      - { series: 'namegate_rules_version{job="namegate",instance="a"}', values: 7x30 }
      - { series: 'namegate_rules_info{job="namegate",instance="a",digest="x"}', values: 1x30 }
      - { series: 'namegate_build_info{job="namegate",instance="b"}', values: 1x30 }
      - { series: 'namegate_fleet_info{job="namegate",instance="b",fleet="edge"}', values: 1x30 }
      - { series: 'namegate_fleet_canary{job="namegate",instance="b"}', values: 1x30 }
      - { series: 'namegate_rules_version{job="namegate",instance="b"}', values: 8x30 }
      - { series: 'namegate_rules_info{job="namegate",instance="b",digest="y"}', values: 1x30 }
      - { series: 'namegate_build_info{job="namegate",instance="c"}', values: 1x30 }
      - { series: 'namegate_fleet_info{job="namegate",instance="c",fleet="edge"}', values: 1x30 }
      - { series: 'namegate_fleet_canary{job="namegate",instance="c"}', values: 0x30 }
      - { series: 'namegate_rules_version{job="namegate",instance="c"}', values: 7x30 }
      - { series: 'namegate_rules_info{job="namegate",instance="c",digest="x"}', values: 1x30 }
      - { series: 'namegate_build_info{job="namegate",instance="d"}', values: 1x30 }
      - { series: 'namegate_fleet_info{job="namegate",instance="d",fleet="edge"}', values: 1x30 }
      - { series: 'namegate_fleet_canary{job="namegate",instance="d"}', values: 0x30 }
      - { series: 'namegate_rules_version{job="namegate",instance="d"}', values: 6x30 }
      - { series: 'namegate_rules_info{job="namegate",instance="d",digest="w"}', values: 1x30 }
      - { series: 'namegate_build_info{job="namegate",instance="e"}', values: 1x30 }
      - { series: 'namegate_fleet_info{job="namegate",instance="e",fleet="core"}', values: 1x30 }
      - { series: 'namegate_fleet_canary{job="namegate",instance="e"}', values: 0x30 }
      - { series: 'namegate_rules_version{job="namegate",instance="e"}', values: 2x30 }
      - { series: 'namegate_rules_info{job="namegate",instance="e",digest="z"}', values: 1x30 }
    alert_rule_test:
      - { alertname: NamegateCanaryLeft, eval_time: 20m }
      - alertname: NamegateRulesStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: d, fleet: edge, severity: warning }
            exp_annotations: { summary: d serves an older version than other nodes }
      - alertname: NamegateDigestDiffers
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: namegate, instance: d, fleet: edge, severity: warning, digest: w }
            exp_annotations: { summary: d serves other rules than most nodes }

  - interval: 1m
    input_series:
      - { series: 'namegate_fleet_connected{job="namegate",instance="a"}', values: 0x70 }
      - { series: 'namegate_fleet_connected{job="namegate",instance="b"}', values: 1x70 }
    alert_rule_test:
      - { alertname: NamegateBrokerLost, eval_time: 0m }
      - alertname: NamegateBrokerLost
        eval_time: 65m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: critical }
            exp_annotations: { summary: a has lost its fleet's broker }

  - interval: 1m
    input_series:
      - { series: 'namegate_fleet_behind{job="namegate",instance="a"}', values: 1x70 }
      - { series: 'namegate_fleet_behind{job="namegate",instance="b"}', values: 0x70 }
    alert_rule_test:
      - { alertname: NamegateBehindFleet, eval_time: 0m }
      - alertname: NamegateBehindFleet
        eval_time: 65m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: a does not serve what was published }

  - interval: 1m
    input_series:
      - { series: 'namegate_fleet_head_refused{job="namegate",instance="a"}', values: 1x70 }
      - { series: 'namegate_fleet_head_refused{job="namegate",instance="b"}', values: 0x70 }
    alert_rule_test:
      - { alertname: NamegateHeadRefused, eval_time: 0m }
      - alertname: NamegateHeadRefused
        eval_time: 65m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: a refuses the head that its broker holds }

  - interval: 1m
    input_series:
      - { series: 'namegate_fleet_canary{job="namegate",instance="a"}', values: 1x70 }
      - { series: 'namegate_fleet_canary{job="namegate",instance="b"}', values: 0x70 }
    alert_rule_test:
      - { alertname: NamegateCanaryLeft, eval_time: 0m }
      - alertname: NamegateCanaryLeft
        eval_time: 65m
        exp_alerts:
          - exp_labels: { job: namegate, instance: a, severity: warning }
            exp_annotations: { summary: a has been a canary for an hour }
