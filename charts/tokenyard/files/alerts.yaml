groups:
  - name: tokenyard
    rules:
      - alert: TokenyardStalled
        expr: max by (namespace, deployment, reason) (tokenyard_deployment_condition{condition="Stalled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} is stalled: {{ $labels.reason }}."
      - alert: TokenyardErrors
        expr: |
          sum by (namespace, deployment) (rate(tokenyard_requests_total{status=~"5.."}[5m]))
            / sum by (namespace, deployment) (rate(tokenyard_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} fails over 5% of its requests."
      - alert: TokenyardOverloaded
        expr: sum by (namespace, deployment) (rate(tokenyard_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} turns requests away. Add workers."
      - alert: TokenyardLosingWorkers
        expr: sum by (namespace, deployment) (rate(tokenyard_failovers_total{cause="ABORTED"}[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Engines of {{ $labels.namespace }}/{{ $labels.deployment }} keep dying under requests."
      - alert: TokenyardOperatorDown
        expr: absent(tokenyard_operator_reconcile_seconds_count)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The operator is down. Models go on serving, but nothing scales or wakes."
