# docs/troubleshooting.md says what to do for each alert. The scrape job must be named "namegate".
groups:
  - name: namegate
    rules:
      - record: instance_outcome:namegate_queries:rate5m
        expr: sum by (job, instance, outcome) (rate(namegate_queries_total[5m]))
      # Failures at a tenant's own limit, and those of optional pools, have alerts of their own.
      - record: instance:namegate_failures:rate5m
        expr: sum by (job, instance) (rate(namegate_queries_total{outcome="failed", reason!="in_flight_limit"}[5m]))
      - record: instance:namegate_failures:ratio5m
        expr: (instance:namegate_failures:rate5m - sum by (job, instance) (rate(namegate_optional_pool_failures_total[5m]))
          or instance:namegate_failures:rate5m)
          / sum by (job, instance) (instance_outcome:namegate_queries:rate5m)
      - record: instance:namegate_query_duration_seconds:p99
        expr: histogram_quantile(0.99, sum by (job, instance, le) (rate(namegate_query_duration_seconds_bucket[5m])))
      # The nodes that should agree with each other: those of one fleet, or of none, without canaries.
      - record: instance:namegate_should_agree:info
        expr: (namegate_fleet_info or on (job, instance) namegate_build_info)
          unless on (job, instance) namegate_fleet_canary == 1
      - record: instance_fleet:namegate_rules:version
        expr: namegate_rules_version * on (job, instance) group_left (fleet) instance:namegate_should_agree:info
      - record: instance_fleet:namegate_rules:info
        expr: namegate_rules_info * on (job, instance) group_left (fleet) instance:namegate_should_agree:info
      - record: backend:namegate_backend_failures:ratio5m
        expr: (sum without (rcode) (rate(namegate_backend_responses_total{rcode!~"NOERROR|NXDOMAIN"}[5m]))
          + rate(namegate_backend_unanswered_total[5m]))
          / (sum without (rcode) (rate(namegate_backend_responses_total[5m])) + rate(namegate_backend_unanswered_total[5m]))

      - alert: NamegateDown
        expr: up{job="namegate"} == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot be scraped" }

      - alert: NamegateNotServing
        expr: namegate_serving == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} is not serving" }

      - alert: NamegateGated
        expr: namegate_gated_tenants{by="apply"} > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} has gated tenants after a failed apply" }

      - alert: NamegateStateNotSaved
        expr: namegate_state_saved == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} holds gates that are not on disk" }

      - alert: NamegateRulesStale
        expr: instance_fleet:namegate_rules:version
          < on (job, fleet) group_left max by (job, fleet) (instance_fleet:namegate_rules:version)
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} serves an older version than other nodes" }

      - alert: NamegateDigestDiffers
        expr: instance_fleet:namegate_rules:info unless on (job, fleet, digest)
          topk by (job, fleet) (1, count by (job, fleet, digest) (instance_fleet:namegate_rules:info))
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} serves other rules than most nodes" }

      - alert: NamegateBrokerLost
        expr: namegate_fleet_connected == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} has lost its fleet's broker" }

      - alert: NamegateBehindFleet
        expr: namegate_fleet_behind == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} does not serve what was published" }

      - alert: NamegateHeadRefused
        expr: namegate_fleet_head_refused == 1
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} refuses the head that its broker holds" }

      - alert: NamegateCanaryLeft
        expr: namegate_fleet_canary == 1
        for: 1h
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has been a canary for an hour" }

      - alert: NamegateApplyFailed
        expr: namegate_last_apply_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} did not take its last rule set" }

      - alert: NamegatePoolNotReady
        expr: namegate_pool_ready == 0 unless namegate_pool_optional
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot verify a pool" }

      - alert: NamegateOptionalPoolNotReady
        expr: namegate_pool_ready == 0 and namegate_pool_optional
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} cannot verify the optional pool {{ $labels.pool }}" }

      - alert: NamegateBackendDown
        expr: namegate_backends_down > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has backends that fail their health check" }

      - alert: NamegateBackendSetAside
        expr: namegate_backend_set_aside == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has set {{ $labels.backend }} aside in pool {{ $labels.pool }}" }

      - alert: NamegateBackendSlow
        expr: rate(namegate_backend_response_duration_seconds_bucket{le="0.1"}[5m])
          / ignoring (le) (rate(namegate_backend_response_duration_seconds_count[5m]) > 0.1) < 0.5
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} waits over 100 ms for most replies of {{ $labels.backend }}" }

      - alert: NamegateBackendFailing
        expr: backend:namegate_backend_failures:ratio5m > 0.25
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} sees {{ $labels.backend }} fail over 25% of its queries" }

      - alert: NamegateServfail
        expr: sum by (job, instance) (rate(namegate_responses_total{rcode="SERVFAIL"}[5m]))
          / sum by (job, instance) (rate(namegate_responses_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} gives SERVFAIL to over 5% of queries" }

      - alert: NamegateQueriesFailing
        expr: instance:namegate_failures:ratio5m > 0.01
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} fails over 1% of queries" }

      - alert: NamegateSlow
        expr: instance:namegate_query_duration_seconds:p99 > 0.5
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} takes over 0.5 s for 1% of queries" }

      - alert: NamegateTenantOverLimit
        expr: sum by (job, instance) (rate(namegate_queries_total{reason=~"rate_limit|rate_limit_truncate|in_flight_limit"}[5m])) > 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has a tenant that is over its limits" }

      - alert: NamegateDropping
        expr: rate(namegate_kernel_drops_total[5m]) + rate(namegate_unsent_replies_total[5m]) > 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} drops datagrams" }

      - alert: NamegateShedding
        expr: rate(namegate_clients_shed_total{reason=~"limit|descriptors|evicted|overload"}[5m]) > 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} turns connections away" }

      - alert: NamegateCertificateExpiring
        expr: namegate_certificate_expiry_timestamp_seconds - time() < 14 * 86400 > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has a certificate that expires within 14 days: {{ $labels.certificate }}" }

      - alert: NamegateCertificateExpired
        expr: namegate_certificate_expiry_timestamp_seconds <= time()
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} serves an expired certificate: {{ $labels.certificate }}" }

      - alert: NamegateCertificateReloadFailed
        expr: namegate_certificate_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} could not reload its certificates" }

      - alert: NamegateQueryLogDropping
        expr: rate(namegate_query_log_entries_total{result="dropped"}[5m]) > 0
          or rate(namegate_dnstap_queries_total{result="dropped"}[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} loses entries of a query log" }

      - alert: NamegatePolicyFailing
        expr: sum by (job, instance, tenant, policy) (rate(namegate_policy_failures_total[5m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has a policy that keeps failing" }
