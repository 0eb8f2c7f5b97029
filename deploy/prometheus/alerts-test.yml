# A case with no exp_alerts expects silence.
rule_files: [alerts.yml]
tests:
  - name: one missed scrape is no outage
    interval: 1m
    input_series:
      - {series: 'up{job="aforge", instance="a"}', values: 1 0 1 1 0 0 0}
      - {series: 'up{job="aforge", instance="b"}', values: 1x6}
    alert_rule_test:
      - {alertname: AforgeServerDown, eval_time: 1m}
      - alertname: AforgeServerDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: aforge, instance: a}
            exp_annotations:
              summary: a cannot be scraped

  - name: only the server without a vault is named
    interval: 1m
    input_series:
      - {series: 'aforge_vault_up{job="aforge", instance="a"}', values: 1 0 0}
      - {series: 'aforge_vault_up{job="aforge", instance="b"}', values: 1x2}
    alert_rule_test:
      - {alertname: AforgeVaultDown, eval_time: 1m}
      - alertname: AforgeVaultDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: aforge, instance: a}
            exp_annotations:
              summary: a cannot read the vault, so nothing starts through it

  - name: a restart with the vault down is no loss
    interval: 1m
    input_series:
      - {series: 'arifos_vault_entries_total{job="aforge", instance="a"}', values: 90 0 95 70}
      - {series: 'aforge_vault_up{job="aforge", instance="a"}', values: 1 0 1 1}
    alert_rule_test:
      - {alertname: AforgeLedgerShrank, eval_time: 1m}
      - {alertname: AforgeLedgerShrank, eval_time: 2m}
      - alertname: AforgeLedgerShrank
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The ledger has lost entries; run `aforge vault verify --checkpoint FILE`

  - name: two servers give one halt
    interval: 1m
    input_series:
      - {series: 'aforge_halted{job="aforge", instance="a"}', values: 0 1 0}
      - {series: 'aforge_halted{job="aforge", instance="b"}', values: 0 1 0}
    alert_rule_test:
      - {alertname: AforgeHalted, eval_time: 0m}
      - {alertname: AforgeHalted, eval_time: 2m}
      - alertname: AforgeHalted
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: aforge is halted until a person runs `aforge resume`

  - name: an empty queue starts the wait again
    interval: 1m
    input_series:
      - {series: 'arifos_hold_queue_depth{job="aforge", instance="a"}', values: 1x19 0 2x35}
    alert_rule_test:
      - {alertname: AforgeTicketsWaiting, eval_time: 45m}
      - alertname: AforgeTicketsWaiting
        eval_time: 52m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The queue of tickets has not been empty for 30 minutes; see `aforge holds`

  - name: a restart is no denial
    interval: 1m
    input_series:
      - {series: 'arifos_verdicts_total{job="aforge", instance="a", verdict="VOID"}', values: 4 4 0 0 1x15}
      - {series: 'arifos_verdicts_total{job="aforge", instance="a", verdict="SEAL"}', values: 0+9x19}
    alert_rule_test:
      - {alertname: AforgeActionDenied, eval_time: 3m}
      - {alertname: AforgeActionDenied, eval_time: 18m}
      - alertname: AforgeActionDenied
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: An action was denied; see `aforge log --verdict deny`

  - name: a failure that two servers report counts once
    interval: 1m
    input_series:
      - {series: 'aforge_runs_total{job="aforge", instance="a", ending="failed"}', values: 1x10 2 3 3 6}
      - {series: 'aforge_runs_total{job="aforge", instance="b", ending="failed"}', values: 1x10 2 3 3 6}
      - {series: 'aforge_runs_total{job="aforge", instance="a", ending="exited"}', values: 0+9x14}
    alert_rule_test:
      - {alertname: AforgeRunsCannotStart, eval_time: 11m}
      - alertname: AforgeRunsCannotStart
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: aforge could not carry out several runs; run `aforge doctor` where they failed

  - name: refusals are no errors
    interval: 1m
    input_series:
      - {series: 'arifos_requests_total{job="aforge", instance="a", status="200"}', values: 0+90x10}
      - {series: 'arifos_requests_total{job="aforge", instance="a", status="503"}', values: 0+10x10}
      - {series: 'arifos_requests_total{job="aforge", instance="b", status="423"}', values: 0+900x10}
      - {series: 'arifos_requests_total{job="aforge", instance="b", status="500"}', values: 0+1x10}
    alert_rule_test:
      - {alertname: AforgeServerErrors, eval_time: 3m}
      - alertname: AforgeServerErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a fails over 5% of its requests

  - name: only the sink that drops is named
    interval: 1m
    input_series:
      - {series: 'aforge_telemetry_dropped_total{job="aforge", instance="a", sink="nats"}', values: 0 0 7}
      - {series: 'aforge_telemetry_dropped_total{job="aforge", instance="a", sink="metrics"}', values: 0x2}
    alert_rule_test:
      - {alertname: AforgeTelemetryDropped, eval_time: 1m}
      - alertname: AforgeTelemetryDropped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, sink: nats}
            exp_annotations:
              summary: The nats sink missed receipts, which are still on the ledger
