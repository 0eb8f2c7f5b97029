# Every server reports the whole ledger, so its metrics take `max`. Requests and sinks are each server's own.
groups:
  - name: aforge
    rules:
      - alert: AforgeServerDown
        expr: up{job="aforge"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"

      - alert: AforgeVaultDown
        expr: aforge_vault_up{job="aforge"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the vault, so nothing starts through it"

      - alert: AforgeLedgerShrank
        # A server that starts while the vault is down reports 0 entries.
        expr: |
          count(
            arifos_vault_entries_total{job="aforge"} < max_over_time(arifos_vault_entries_total{job="aforge"}[1h])
            and aforge_vault_up == 1
          )
        labels: {severity: critical}
        annotations:
          summary: The ledger has lost entries; run `aforge vault verify --checkpoint FILE`

      - alert: AforgeHalted
        expr: max(aforge_halted{job="aforge"}) == 1
        labels: {severity: warning}
        annotations:
          summary: aforge is halted until a person runs `aforge resume`

      - alert: AforgeTicketsWaiting
        # Half of a ticket's default life.
        expr: max(arifos_hold_queue_depth{job="aforge"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The queue of tickets has not been empty for 30 minutes; see `aforge holds`

      - alert: AforgeActionDenied
        # arifos_void_events_total would miss the first of each kind, since its series begin at 1.
        expr: max(increase(arifos_verdicts_total{job="aforge", verdict="VOID"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: An action was denied; see `aforge log --verdict deny`

      - alert: AforgeRunsCannotStart
        # A command's own failure ends as "exited".
        expr: max(increase(aforge_runs_total{job="aforge", ending="failed"}[10m])) > 2
        labels: {severity: warning}
        annotations:
          summary: aforge could not carry out several runs; run `aforge doctor` where they failed

      - alert: AforgeServerErrors
        expr: |
          sum by (instance) (rate(arifos_requests_total{job="aforge", status=~"5.."}[5m]))
          / sum by (instance) (rate(arifos_requests_total{job="aforge"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} fails over 5% of its requests"

      - alert: AforgeTelemetryDropped
        expr: sum by (sink) (increase(aforge_telemetry_dropped_total{job="aforge"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.sink }} sink missed receipts, which are still on the ledger
