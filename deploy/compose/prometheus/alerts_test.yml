# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one failed scrape is not an outage
    interval: 1m
    input_series:
      - {series: 'up{job="sublet"}', values: 1 0 1 1 0x10}
    alert_rule_test:
      - {alertname: SubletCollectorDown, eval_time: 3m}
      - alertname: SubletCollectorDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: sublet}
            exp_annotations: {summary: "The metrics collector does not answer, so no other alert can fire. Start `sublet serve metrics`."}

  - name: a takeover is not an outage
    interval: 1m
    input_series:
      - {series: 'sublet_leader_up', values: 1 0 1 1 0x10}
    alert_rule_test:
      - {alertname: SubletNoLeader, eval_time: 1m}
      - alertname: SubletNoLeader
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No leader answers, so nothing is placed or moved. Run `sublet doctor`."}

  - name: one restart is fine
    interval: 1m
    input_series:
      - {series: 'sublet_leader_takeovers_total', values: 7x15 8x15 9+1x10}
    alert_rule_test:
      - {alertname: SubletLeaderUnsteady, eval_time: 30m}
      - alertname: SubletLeaderUnsteady
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The leader keeps changing. Its log says why."}

  - name: commits turn slow
    interval: 1m
    input_series:
      - {series: 'sublet_leader_commit_seconds_bucket{le="0.25"}', values: 0+100x20 2000x40}
      - {series: 'sublet_leader_commit_seconds_bucket{le="1"}', values: 0+100x61}
      - {series: 'sublet_leader_commit_seconds_bucket{le="+Inf"}', values: 0+100x61}
    alert_rule_test:
      - {alertname: SubletCommitsSlow, eval_time: 20m}
      - alertname: SubletCommitsSlow
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Commits are slow, which lengthens every move's gap. Look at the bus's disk."}

  - name: a full log is fine
    interval: 1m
    input_series:
      - {series: 'sublet_store_bytes{store="LOGS"}', values: 100x30}
      - {series: 'sublet_store_cap_bytes{store="LOGS"}', values: 100x30}
      - {series: 'sublet_store_bytes{store="KV_fleet"}', values: 80x10 95x19}
      - {series: 'sublet_store_cap_bytes{store="KV_fleet"}', values: 100x30}
    alert_rule_test:
      - {alertname: SubletStoreNearlyFull, eval_time: 10m}
      - alertname: SubletStoreNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, store: KV_fleet}
            exp_annotations: {summary: "KV_fleet will soon refuse writes. Raise its cap with `nats stream edit`."}

  - name: one server makes one alert
    interval: 1m
    input_series:
      - {series: 'sublet_store_lagging_replicas{store="LOGS"}', values: 1 0x5 1x20}
      - {series: 'sublet_store_lagging_replicas{store="KV_fleet"}', values: 0x6 1x20}
    alert_rule_test:
      - {alertname: SubletReplicaLagging, eval_time: 10m}
      - alertname: SubletReplicaLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A server of the bus is away or behind. `sublet doctor` names it."}

  - name: an old gap is no news
    interval: 1m
    input_series:
      - {series: 'sublet_history_up', values: 1x40}
      - {series: 'sublet_missed_messages_total{stream="samples"}', values: 50x20 90x19}
    alert_rule_test:
      - {alertname: SubletHistoryIncomplete, eval_time: 20m}
      - alertname: SubletHistoryIncomplete
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "History is not being kept, or has a new gap. The collector's log says more."}

  - name: history cannot be stored
    interval: 1m
    input_series:
      - {series: 'sublet_history_up', values: 1 0 1x8 0x20}
    alert_rule_test:
      - {alertname: SubletHistoryIncomplete, eval_time: 10m}
      - alertname: SubletHistoryIncomplete
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "History is not being kept, or has a new gap. The collector's log says more."}

  - name: a busy member is fine
    interval: 1m
    input_series:
      - {series: 'sublet_member_state{member="m1",state="busy"}', values: 1x70}
      - {series: 'sublet_member_state{member="m2",state="down"}', values: 1x70}
    alert_rule_test:
      - {alertname: SubletMemberDown, eval_time: 30m}
      - alertname: SubletMemberDown
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, member: m2, state: down}
            exp_annotations: {summary: "m2 has been down for an hour."}

  - name: quick handbacks are fine
    interval: 1m
    input_series:
      - {series: 'sublet_handback_seconds_count{outcome="parked"}', values: 0+1x50}
      - {series: 'sublet_handback_seconds_bucket{outcome="parked",le="10"}', values: 0+1x50}
      - {series: 'sublet_handback_seconds_count{outcome="stopped"}', values: 0x40 1x9}
      - {series: 'sublet_handback_seconds_bucket{outcome="stopped",le="10.0"}', values: 0x50}
    alert_rule_test:
      - {alertname: SubletOwnerKeptWaiting, eval_time: 35m}
      - alertname: SubletOwnerKeptWaiting
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A guest stayed in an owner's way for over 10 s. `sublet members` shows who cannot park."}

  - name: moves that are done do not count
    interval: 1m
    input_series:
      - {series: 'sublet_moves_total{cause="gain",result="done"}', values: 0+1x50}
      - {series: 'sublet_moves_total{cause="gain",result="reverted"}', values: 0x35 2x14}
      - {series: 'sublet_moves_total{cause="owner",result="reverted"}', values: 0x20 1x29}
    alert_rule_test:
      - {alertname: SubletMovesReverting, eval_time: 30m}
      - alertname: SubletMovesReverting
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Moves keep being reverted. `sublet moves` says why."}

  - name: a wait passes six hours
    interval: 1m
    input_series:
      - {series: 'sublet_queue_longest_wait_seconds', values: 20400+60x60}
    alert_rule_test:
      - {alertname: SubletQueueStuck, eval_time: 20m}
      - alertname: SubletQueueStuck
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "A task has waited for over six hours. `sublet queue` shows it."}

  - name: a passing problem is fine
    interval: 1m
    input_series:
      - {series: 'sublet_pools{state="ok"}', values: 3x40}
      - {series: 'sublet_pools{state="problem"}', values: 1x5 0x5 1x28}
    alert_rule_test:
      - {alertname: SubletPoolInTrouble, eval_time: 16m}
      - alertname: SubletPoolInTrouble
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, state: problem}
            exp_annotations: {summary: "A pool of CI runners is not working. `sublet pools` says why."}
