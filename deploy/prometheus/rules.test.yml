# Run with: promtool test rules rules.test.yml
# Each case has a site at which its alert fires, and others, nearly alike, at which it must not.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: daemons that are down
    interval: 1m
    input_series:
      - { series: 'up{job="offramp", site="dead", instance="a"}', values: 1 0x9 }
      - { series: 'up{job="offramp", site="dead", instance="b"}', values: 1 0x9 }
      - { series: 'up{job="offramp", site="vanished", instance="a"}', values: 1 stale }
      - { series: 'up{job="offramp", site="half", instance="a"}', values: 1 0x9 }
      - { series: 'up{job="offramp", site="half", instance="b"}', values: 1x10 }
      - { series: 'up{job="offramp", site="restarted", instance="a"}', values: 1x7 0 1 1 }
      - { series: 'up{job="offramp-harness", site="restarted", instance="h"}', values: 0x10 }
    alert_rule_test:
      - { eval_time: 1m, alertname: OfframpSiteDown }
      - eval_time: 8m
        alertname: OfframpSiteDown
        exp_alerts:
          - exp_labels: { severity: critical, site: dead }
            exp_annotations: { summary: No daemon of dead answers scrapes. }
          - exp_labels: { severity: critical, site: vanished }
            exp_annotations: { summary: No daemon of vanished answers scrapes. }
      - { eval_time: 4m, alertname: OfframpDaemonDown }
      - eval_time: 9m
        alertname: OfframpDaemonDown
        exp_alerts:
          - exp_labels: { severity: warning, job: offramp, site: half, instance: a }
            exp_annotations: { summary: "Daemon a of half is down, but another is up." }

  - name: drops and unreported tasks
    interval: 1m
    input_series:
      # Its daemons' counts add up, and unreported tasks do not thin its drop rate.
      - { series: 'offramp_tasks_total{site="bad", instance="a", outcome="on_time"}', values: 0+120x12 }
      - { series: 'offramp_tasks_total{site="bad", instance="b", outcome="on_time"}', values: 0+60x12 }
      - { series: 'offramp_tasks_total{site="bad", instance="a", outcome="missed"}', values: 0+30x12 }
      - { series: 'offramp_tasks_total{site="bad", instance="a", outcome="refused"}', values: 0+15x12 }
      - { series: 'offramp_tasks_total{site="bad", instance="b", outcome="failed"}', values: 0+15x12 }
      - { series: 'offramp_tasks_total{site="bad", instance="a", outcome="unreported"}', values: 0+240x12 }
      # Its daemon restarts.
      - { series: 'offramp_tasks_total{site="good", outcome="on_time"}', values: 0+900x7 900+900x4 }
      - { series: 'offramp_tasks_total{site="good", outcome="missed"}', values: 0+60x7 60+60x4 }
      - { series: 'offramp_tasks_total{site="good", outcome="unreported"}', values: 0+64x7 64+64x4 }
      # Too few to judge by.
      - { series: 'offramp_tasks_total{site="quiet", outcome="missed"}', values: 0+1x12 }
      - { series: 'offramp_tasks_total{site="quiet", outcome="unreported"}', values: 0+1x12 }
    promql_expr_test:
      - expr: round(1e4 * site:offramp_drops_per_task:ratio_rate5m)
        eval_time: 10m
        exp_samples:
          - { labels: '{site="bad"}', value: 2500 }
          - { labels: '{site="good"}', value: 625 }
          - { labels: '{site="quiet"}', value: 10000 }
      - expr: round(1e4 * site:offramp_unreported_per_task:ratio_rate5m)
        eval_time: 10m
        exp_samples:
          - { labels: '{site="bad"}', value: 5000 }
          - { labels: '{site="good"}', value: 625 }
          - { labels: '{site="quiet"}', value: 5000 }
    alert_rule_test:
      - { eval_time: 0m, alertname: OfframpDropRateHigh }
      - eval_time: 10m
        alertname: OfframpDropRateHigh
        exp_alerts:
          - exp_labels: { severity: critical, site: bad }
            exp_annotations: { summary: bad drops 25% of its tasks. }
      - { eval_time: 4m, alertname: OfframpUnreportedShareHigh }
      - eval_time: 10m
        alertname: OfframpUnreportedShareHigh
        exp_alerts:
          - exp_labels: { severity: warning, site: bad }
            exp_annotations: { summary: bad hears no outcome for 50% of its tasks. }

  - name: nodes that take no tasks
    interval: 1m
    input_series:
      - { series: 'offramp_policy_info{site="empty"}', values: 1x5 }
      - { series: 'offramp_policy_info{site="dark"}', values: 1x5 }
      - { series: 'offramp_node_available{site="dark", node="n"}', values: 0x5 }
      - { series: 'offramp_node_masked{site="dark", instance="a", node="n", reason="silent"}', values: 1x5 }
      - { series: 'offramp_node_masked{site="dark", instance="b", node="n", reason="unhealthy"}', values: 1x5 }
      - { series: 'offramp_policy_info{site="good"}', values: 1x5 }
      - { series: 'offramp_node_available{site="good", node="ready"}', values: 1x5 }
      - { series: 'offramp_node_available{site="good", node="drained"}', values: 0x5 }
      - { series: 'offramp_node_masked{site="good", node="drained", reason="draining"}', values: 1x5 }
    alert_rule_test:
      - { eval_time: 0m, alertname: OfframpNoNodeAvailable }
      - eval_time: 3m
        alertname: OfframpNoNodeAvailable
        exp_alerts:
          - exp_labels: { severity: critical, site: dark }
            exp_annotations: { summary: No node of dark takes tasks. }
          - exp_labels: { severity: critical, site: empty }
            exp_annotations: { summary: No node of empty takes tasks. }
      - { eval_time: 0m, alertname: OfframpNodeDown }
      - eval_time: 3m
        alertname: OfframpNodeDown
        exp_alerts:
          - exp_labels: { severity: warning, site: dark, node: "n" }
            exp_annotations: { summary: Node n of dark is silent or unhealthy. }

  - name: uneven load, as the deciding daemon sees it
    interval: 1m
    input_series:
      # Daemon a decides with a CV of 1.5, and dies after 20 minutes. Its standby sees 0.5.
      - { series: 'offramp_decisions_total{site="bad", instance="a"}', values: 0+600x20 stale }
      - { series: 'offramp_load_cv{site="bad", instance="a"}', values: 1x20 stale }
      - { series: 'offramp_load_cv_sampled_sum{site="bad", instance="a"}', values: 0+900x20 stale }
      - { series: 'offramp_load_cv_sampled_count{site="bad", instance="a"}', values: 0+600x20 stale }
      - { series: 'offramp_decisions_total{site="bad", instance="b"}', values: 0x20 600 }
      - { series: 'offramp_load_cv{site="bad", instance="b"}', values: 1x21 }
      - { series: 'offramp_load_cv_sampled_sum{site="bad", instance="b"}', values: 0+300x21 }
      - { series: 'offramp_load_cv_sampled_count{site="bad", instance="b"}', values: 0+600x21 }
      - { series: 'offramp_node_load_ratio{site="bad", node="n"}', values: 0.9x21 }
      - { series: 'offramp_decisions_total{site="idle", instance="a"}', values: 0+1x21 }
      - { series: 'offramp_load_cv{site="idle", instance="a"}', values: 1x21 }
      - { series: 'offramp_load_cv_sampled_sum{site="idle", instance="a"}', values: 0+1200x21 }
      - { series: 'offramp_load_cv_sampled_count{site="idle", instance="a"}', values: 0+600x21 }
      - { series: 'offramp_node_load_ratio{site="idle", node="n"}', values: 0.1x21 }
    promql_expr_test:
      - expr: round(100 * site:offramp_load_cv:mean5m)
        eval_time: 20m
        exp_samples: [{ labels: '{site="bad"}', value: 150 }, { labels: '{site="idle"}', value: 200 }]
      - expr: round(100 * site:offramp_load_cv:mean5m{site="bad"})
        eval_time: 21m
        exp_samples: [{ labels: '{site="bad"}', value: 50 }]
    alert_rule_test:
      - eval_time: 20m
        alertname: OfframpLoadUneven
        exp_alerts:
          - exp_labels: { severity: warning, site: bad }
            exp_annotations: { summary: A node of bad is nearly full while others have room. }
      - { eval_time: 21m, alertname: OfframpLoadUneven }

  - name: percentiles
    interval: 1m
    input_series:
      - { series: 'offramp_decision_latency_seconds_bucket{site="bad", le="0.01"}', values: 0+98x15 }
      - { series: 'offramp_decision_latency_seconds_bucket{site="bad", le="0.02"}', values: 0+100x15 }
      - { series: 'offramp_decision_latency_seconds_bucket{site="bad", le="+Inf"}', values: 0+100x15 }
      - { series: 'offramp_decision_latency_seconds_bucket{site="good", le="0.01"}', values: 0+100x15 }
      - { series: 'offramp_decision_latency_seconds_bucket{site="good", le="+Inf"}', values: 0+100x15 }
      - { series: 'offramp_task_delay_seconds_bucket{site="good", le="1.0"}', values: 0+100x15 }
      - { series: 'offramp_task_delay_seconds_bucket{site="good", le="+Inf"}', values: 0+100x15 }
    promql_expr_test:
      - expr: round(100 * site:offramp_task_delay_seconds:p99_5m)
        eval_time: 10m
        exp_samples: [{ labels: '{site="good"}', value: 99 }]
    alert_rule_test:
      - { eval_time: 9m, alertname: OfframpDecisionsSlow }
      - eval_time: 15m
        alertname: OfframpDecisionsSlow
        exp_alerts:
          - exp_labels: { severity: warning, site: bad }
            exp_annotations: { summary: One decision in a hundred at bad takes over 15ms. }

  - name: fallbacks and lost lines
    interval: 1m
    input_series:
      - { series: 'offramp_fallbacks_total{site="bad", instance="a"}', values: 0 0 3x10 }
      - { series: 'offramp_fallbacks_total{site="good", instance="a"}', values: 7 7 0x10 }
      - { series: 'offramp_decision_log_lost_lines_total{site="bad", instance="a"}', values: 0 0 3x10 }
      - { series: 'offramp_decision_log_lost_lines_total{site="good", instance="a"}', values: 7x12 }
    alert_rule_test:
      - eval_time: 3m
        alertname: OfframpPolicyFailing
        exp_alerts:
          - exp_labels: { severity: warning, site: bad, instance: a }
            exp_annotations: { summary: "The policy fails at a of bad, and a rule answers." }
      - { eval_time: 10m, alertname: OfframpPolicyFailing }
      - eval_time: 3m
        alertname: OfframpDecisionLogLosingLines
        exp_alerts:
          - exp_labels: { severity: warning, site: bad, instance: a }
            exp_annotations: { summary: The decision or outcome log of a at bad loses lines. }
      - { eval_time: 10m, alertname: OfframpDecisionLogLosingLines }

  - name: standbys that are out of step
    interval: 1m
    input_series:
      - { series: 'offramp_policy_info{site="bad", instance="a", revision="new"}', values: 1x20 }
      - { series: 'offramp_policy_info{site="bad", instance="b", revision="old"}', values: 1x20 }
      - { series: 'offramp_node_available{site="bad", instance="a", node="n"}', values: 1x20 }
      - { series: 'offramp_decisions_total{site="bad", instance="a"}', values: 0+60x20 }
      - { series: 'offramp_decisions_total{site="bad", instance="b"}', values: 0+6x20 }
      # Another site may serve another policy. This one fails over cleanly after 8 minutes.
      - { series: 'offramp_policy_info{site="good", instance="a", revision="other"}', values: 1x20 }
      - { series: 'offramp_policy_info{site="good", instance="b", revision="other"}', values: 1x20 }
      - { series: 'offramp_node_available{site="good", instance="a", node="m"}', values: 1x20 }
      - { series: 'offramp_node_available{site="good", instance="b", node="m"}', values: 1x20 }
      - { series: 'offramp_decisions_total{site="good", instance="a"}', values: 0+60x8 480x11 }
      - { series: 'offramp_decisions_total{site="good", instance="b"}', values: 0x8 60+60x11 }
    alert_rule_test:
      - { eval_time: 10m, alertname: OfframpPoliciesDiffer }
      - eval_time: 20m
        alertname: OfframpPoliciesDiffer
        exp_alerts:
          - exp_labels: { severity: warning, site: bad }
            exp_annotations: { summary: The daemons of bad serve different policies. }
      - { eval_time: 10m, alertname: OfframpDaemonMissesNodes }
      - eval_time: 20m
        alertname: OfframpDaemonMissesNodes
        exp_alerts:
          - exp_labels: { severity: warning, site: bad, instance: b }
            exp_annotations: { summary: Daemon b knows only 0 of the nodes of bad. }
      - { eval_time: 5m, alertname: OfframpSeveralDaemonsDeciding }
      - eval_time: 12m
        alertname: OfframpSeveralDaemonsDeciding
        exp_alerts:
          - exp_labels: { severity: warning, site: bad }
            exp_annotations: { summary: The terminals of bad are split between daemons. }

  - name: refusals
    interval: 1m
    input_series:
      - { series: 'offramp_decisions_total{site="bad", placement="edge"}', values: 0+540x15 }
      - { series: 'offramp_decisions_total{site="bad", placement="reject"}', values: 0+60x15 }
      - { series: 'offramp_refusals_total{site="bad", reason="full"}', values: 0+48x15 }
      - { series: 'offramp_refusals_total{site="bad", reason="late"}', values: 0+12x15 }
      # Too few to judge by.
      - { series: 'offramp_decisions_total{site="quiet", placement="reject"}', values: 0+2x15 }
      - { series: 'offramp_refusals_total{site="quiet", reason="full"}', values: 0+2x15 }
    alert_rule_test:
      - { eval_time: 4m, alertname: OfframpRefusalsHigh }
      - eval_time: 12m
        alertname: OfframpRefusalsHigh
        exp_alerts:
          - exp_labels: { severity: warning, site: bad, reason: full }
            exp_annotations: { summary: "bad refuses 8% of its tasks, for the reason full." }

  - name: nodes that miss deadlines
    interval: 1m
    input_series:
      # A standby hears of the same runs, which must not thin the misses.
      - { series: 'offramp_node_misses_total{site="s", instance="a", node="bad"}', values: 0+30x15 }
      - { series: 'offramp_node_run_seconds_count{site="s", instance="a", node="bad"}', values: 0+100x15 }
      - { series: 'offramp_node_run_seconds_count{site="s", instance="b", node="bad"}', values: 0+100x15 }
      - { series: 'offramp_node_misses_total{site="s", instance="a", node="hung"}', values: 0+10x15 }
      - { series: 'offramp_node_run_seconds_count{site="s", instance="a", node="hung"}', values: 0x15 }
      - { series: 'offramp_node_misses_total{site="s", instance="a", node="busy"}', values: 0+30x15 }
      - { series: 'offramp_node_run_seconds_count{site="s", instance="a", node="busy"}', values: 0+600x15 }
      - { series: 'offramp_node_misses_total{site="s", instance="a", node="quiet"}', values: 0+1x15 }
      - { series: 'offramp_node_run_seconds_count{site="s", instance="a", node="quiet"}', values: 0x15 }
    alert_rule_test:
      - { eval_time: 4m, alertname: OfframpNodeMissesHigh }
      - eval_time: 12m
        alertname: OfframpNodeMissesHigh
        exp_alerts:
          - exp_labels: { severity: warning, site: s, node: bad }
            exp_annotations: { summary: Node bad of s missed 150 deadlines in five minutes. }
          - exp_labels: { severity: warning, site: s, node: hung }
            exp_annotations: { summary: Node hung of s missed 50 deadlines in five minutes. }

  - name: nodes that slow down after 100 minutes
    interval: 1m
    input_series:
      - { series: 'offramp_node_run_seconds_count{site="s", node="bad"}', values: 0+10x120 }
      - { series: 'offramp_node_run_seconds_sum{site="s", node="bad"}', values: 0+1x100 103+3x19 }
      # Three times the tasks, each as long as before.
      - { series: 'offramp_node_run_seconds_count{site="s", node="busier"}', values: 0+10x100 1030+30x19 }
      - { series: 'offramp_node_run_seconds_sum{site="s", node="busier"}', values: 0+1x100 103+3x19 }
      - { series: 'offramp_node_run_seconds_count{site="s", node="quiet"}', values: 0+1x120 }
      - { series: 'offramp_node_run_seconds_sum{site="s", node="quiet"}', values: 0+1x100 103+3x19 }
    alert_rule_test:
      - { eval_time: 108m, alertname: OfframpNodeSlowed }
      - eval_time: 118m
        alertname: OfframpNodeSlowed
        exp_alerts:
          - exp_labels: { severity: warning, site: s, node: bad }
            exp_annotations: { summary: Runs on bad of s take 3 times as long as before. }

  - name: budgets, reloads and state
    interval: 1m
    input_series:
      - { series: 'offramp_budget_left{site="bad", instance="a"}', values: 100 50 5x28 }
      - { series: 'offramp_reloads_total{site="bad", instance="a", result="failed"}', values: 0x4 1x25 }
      - { series: 'offramp_state_write_failures_total{site="bad", instance="a"}', values: 0+6x10 60x19 }
      # It has had nothing left for as long as it has been scraped.
      - { series: 'offramp_budget_left{site="spent", instance="a"}', values: 0x30 }
      - { series: 'offramp_budget_left{site="good", instance="a"}', values: 100 50 20x28 }
      - { series: 'offramp_reloads_total{site="good", instance="a", result="applied"}', values: 0x4 1x25 }
      - { series: 'offramp_reloads_total{site="good", instance="a", result="failed"}', values: 0x30 }
      - { series: 'offramp_state_write_failures_total{site="good", instance="a"}', values: 7x30 }
    alert_rule_test:
      - { eval_time: 4m, alertname: OfframpBudgetLow }
      - eval_time: 10m
        alertname: OfframpBudgetLow
        exp_alerts:
          - exp_labels: { severity: warning, site: bad, instance: a }
            exp_annotations: { summary: Daemon a of bad has 5 of its budget left. }
          - exp_labels: { severity: warning, site: spent, instance: a }
            exp_annotations: { summary: Daemon a of spent has 0 of its budget left. }
      - eval_time: 10m
        alertname: OfframpReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning, site: bad, instance: a, result: failed }
            exp_annotations: { summary: "A reload of a at bad failed, and changed nothing." }
      - { eval_time: 25m, alertname: OfframpReloadFailed }
      - eval_time: 10m
        alertname: OfframpStateNotSaved
        exp_alerts:
          - exp_labels: { severity: warning, site: bad, instance: a }
            exp_annotations: { summary: Daemon a of bad cannot write its state. }
      - { eval_time: 20m, alertname: OfframpStateNotSaved }
