# Each alert names a next step. Sending them anywhere takes an Alertmanager.
# alerts_test.yml shows when each fires.
groups:
  - name: sublet
    rules:
      - alert: SubletCollectorDown
        expr: up{job="sublet"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The metrics collector does not answer, so no other alert can fire. Start `sublet serve metrics`.

      - alert: SubletNoLeader
        expr: sublet_leader_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No leader answers, so nothing is placed or moved. Run `sublet doctor`.

      - alert: SubletLeaderUnsteady
        expr: increase(sublet_leader_takeovers_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The leader keeps changing. Its log says why.

      - alert: SubletCommitsSlow
        expr: histogram_quantile(0.9, rate(sublet_leader_commit_seconds_bucket[10m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commits are slow, which lengthens every move's gap. Look at the bus's disk.

      - alert: SubletStoreNearlyFull
        # The other stores drop their oldest data, and are meant to fill.
        expr: sublet_store_bytes{store=~"KV_.*|OBJ_.*"} / sublet_store_cap_bytes > 0.9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.store }} will soon refuse writes. Raise its cap with `nats stream edit`."

      - alert: SubletReplicaLagging
        expr: max without (store) (sublet_store_lagging_replicas) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A server of the bus is away or behind. `sublet doctor` names it.

      - alert: SubletHistoryIncomplete
        expr: sublet_history_up == 0 or sum without (stream) (increase(sublet_missed_messages_total[15m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: History is not being kept, or has a new gap. The collector's log says more.

      - alert: SubletMemberDown
        # Workstations are switched off for a while all the time.
        expr: sublet_member_state{state="down"} == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.member }} has been down for an hour."

      - alert: SubletOwnerKeptWaiting
        expr: >-
          sum without (outcome) (increase(sublet_handback_seconds_count[30m]))
          - sum without (outcome, le) (increase(sublet_handback_seconds_bucket{le=~"10(\\.0)?"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A guest stayed in an owner's way for over 10 s. `sublet members` shows who cannot park.

      - alert: SubletMovesReverting
        expr: sum without (cause, result) (increase(sublet_moves_total{result="reverted"}[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Moves keep being reverted. `sublet moves` says why.

      - alert: SubletQueueStuck
        expr: sublet_queue_longest_wait_seconds > 6 * 3600
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A task has waited for over six hours. `sublet queue` shows it.

      - alert: SubletPoolInTrouble
        expr: sublet_pools{state="problem"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A pool of CI runners is not working. `sublet pools` says why.
