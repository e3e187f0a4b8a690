# Offramp's recording and alert rules. They expect daemons to be scraped as the job `offramp`, with
# one `site` label for a daemon and its standbys. One copy serves all sites.
# They are one group, so that each rule sees what the ones above it have just recorded.
groups:
  - name: offramp
    rules:
      - record: site_outcome:offramp_tasks:rate5m
        expr: sum by (site, outcome) (rate(offramp_tasks_total[5m]))

      - record: site:offramp_drops_per_task:ratio_rate5m
        expr: |
          sum by (site) (site_outcome:offramp_tasks:rate5m{outcome=~"missed|refused|failed"})
            / sum by (site) (site_outcome:offramp_tasks:rate5m{outcome!="unreported"})

      - record: site:offramp_unreported_per_task:ratio_rate5m
        expr: |
          sum by (site) (site_outcome:offramp_tasks:rate5m{outcome="unreported"})
            / sum by (site) (site_outcome:offramp_tasks:rate5m)

      - record: site_instance:offramp_decisions:rate5m
        expr: sum by (site, instance) (rate(offramp_decisions_total[5m]))

      # Of the running daemon that decides most. A standby sees no bookings, so its load differs.
      - record: site:offramp_load_cv:mean5m
        expr: |
          max by (site) (
            rate(offramp_load_cv_sampled_sum[5m]) / rate(offramp_load_cv_sampled_count[5m])
            and on (site, instance) topk by (site) (
              1, site_instance:offramp_decisions:rate5m and on (site, instance) offramp_load_cv
            )
          )

      - record: site:offramp_task_delay_seconds:p99_5m
        expr: |
          histogram_quantile(0.99, sum by (site, le) (rate(offramp_task_delay_seconds_bucket[5m])))

      - record: site:offramp_decision_latency_seconds:p99_5m
        expr: |
          histogram_quantile(
            0.99, sum by (site, le) (rate(offramp_decision_latency_seconds_bucket[5m]))
          )

      # Looking back an hour also catches a site whose targets have vanished from discovery.
      - alert: OfframpSiteDown
        expr: |
          group by (site) (last_over_time(up{job="offramp"}[1h]))
            unless on (site) up{job="offramp"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No daemon of {{ $labels.site }} answers scrapes.

      - alert: OfframpDaemonDown
        expr: up{job="offramp"} == 0 and on (site) up{job="offramp"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Daemon {{ $labels.instance }} of {{ $labels.site }} is down, but another is up.

      # The window smooths it and the count keeps a quiet site quiet, so it needs no `for`.
      - alert: OfframpDropRateHigh
        expr: |
          site:offramp_drops_per_task:ratio_rate5m > 0.1
            and 300 * sum by (site) (
              site_outcome:offramp_tasks:rate5m{outcome=~"missed|refused|failed"}
            ) > 20
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.site }} drops {{ $value | humanizePercentage }} of its tasks.'

      - alert: OfframpUnreportedShareHigh
        expr: |
          site:offramp_unreported_per_task:ratio_rate5m > 0.1
            and on (site) 300 * site_outcome:offramp_tasks:rate5m{outcome="unreported"} > 20
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.site }} hears no outcome for {{ $value | humanizePercentage }} of its tasks.'

      - alert: OfframpNoNodeAvailable
        expr: group by (site) (offramp_policy_info) unless on (site) offramp_node_available == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No node of {{ $labels.site }} takes tasks.

      - alert: OfframpNodeDown
        expr: group by (site, node) (offramp_node_masked{reason=~"silent|unhealthy"})
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Node {{ $labels.node }} of {{ $labels.site }} is silent or unhealthy.

      - alert: OfframpRefusalsHigh
        expr: |
          (sum by (site, reason) (increase(offramp_refusals_total[5m])) > 20)
            / on (site) group_left sum by (site) (increase(offramp_decisions_total[5m])) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.site }} refuses {{ $value | humanizePercentage }} of its tasks, for the reason {{ $labels.reason }}.'

      # Every daemon hears the same agents, so their counts of runs must not be added.
      - alert: OfframpNodeMissesHigh
        expr: |
          (sum by (site, node) (increase(offramp_node_misses_total[5m])) > 20)
            > 0.2 * max by (site, node) (increase(offramp_node_run_seconds_count[5m]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Node {{ $labels.node }} of {{ $labels.site }} missed {{ $value | humanize }} deadlines in five minutes.

      - alert: OfframpNodeSlowed
        expr: |
          max by (site, node) (
            increase(offramp_node_run_seconds_sum[5m])
              / (increase(offramp_node_run_seconds_count[5m]) > 20)
              / (
                increase(offramp_node_run_seconds_sum[1h] offset 30m)
                  / (increase(offramp_node_run_seconds_count[1h] offset 30m) > 20)
              )
          ) > 2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Runs on {{ $labels.node }} of {{ $labels.site }} take {{ $value | humanize }} times as long as before.

      # A nearly idle site has a high CV too, which does no harm.
      - alert: OfframpLoadUneven
        expr: |
          site:offramp_load_cv:mean5m > 1
            and max by (site) (avg_over_time(offramp_node_load_ratio[5m])) > 0.8
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A node of {{ $labels.site }} is nearly full while others have room.

      - alert: OfframpDecisionsSlow
        expr: site:offramp_decision_latency_seconds:p99_5m > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: One decision in a hundred at {{ $labels.site }} takes over {{ $value | humanizeDuration }}.

      - alert: OfframpPolicyFailing
        expr: increase(offramp_fallbacks_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: The policy fails at {{ $labels.instance }} of {{ $labels.site }}, and a rule answers.

      - alert: OfframpPoliciesDiffer
        expr: count by (site) (group by (site, revision) (offramp_policy_info)) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The daemons of {{ $labels.site }} serve different policies.

      # It waits out the ten minutes for which an older daemon remembers a silent node.
      - alert: OfframpDaemonMissesNodes
        expr: |
          (
            count by (site, instance) (offramp_node_available)
              or 0 * group by (site, instance) (offramp_policy_info)
          ) < on (site) group_left count by (site) (group by (site, node) (offramp_node_available))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Daemon {{ $labels.instance }} knows only {{ $value }} of the nodes of {{ $labels.site }}.

      # After a clean failover both rates are above zero for five minutes.
      - alert: OfframpSeveralDaemonsDeciding
        expr: count by (site) (site_instance:offramp_decisions:rate5m > 0) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The terminals of {{ $labels.site }} are split between daemons.

      - alert: OfframpDecisionLogLosingLines
        expr: increase(offramp_decision_log_lost_lines_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: The decision or outcome log of {{ $labels.instance }} at {{ $labels.site }} loses lines.

      # The most that was left in a day stands for the budget's amount.
      - alert: OfframpBudgetLow
        expr: offramp_budget_left <= 0.1 * max_over_time(offramp_budget_left[1d])
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Daemon {{ $labels.instance }} of {{ $labels.site }} has {{ $value | humanize }} of its budget left.

      - alert: OfframpReloadFailed
        expr: increase(offramp_reloads_total{result="failed"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: A reload of {{ $labels.instance }} at {{ $labels.site }} failed, and changed nothing.

      - alert: OfframpStateNotSaved
        expr: increase(offramp_state_write_failures_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Daemon {{ $labels.instance }} of {{ $labels.site }} cannot write its state.
