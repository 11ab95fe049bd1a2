# Example Prometheus rules for the series on Flower's /metrics. Change the thresholds to suit your traffic.
groups:
  - name: tokenpace
    rules:
      - alert: TokenpaceRedisAway
        expr: tokenpace_redis_up == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "Redis does not answer, so no call can start."}

      - alert: TokenpaceNoWorker
        expr: tokenpace_workers == 0 and tokenpace_workers_wanted > 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "Tasks are queued and no worker is running."}

      - alert: TokenpaceModelStopped
        expr: tokenpace_limited_by{reason=~"paused|daily_quota"} == 1 and on (model) tokenpace_backlog > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.model }} has a backlog and sends nothing: {{ $labels.reason }}."}

      - alert: TokenpaceQuotaUnused
        expr: tokenpace_limited_by{reason=~"threads|slow_workers"} == 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "More workers would send {{ $labels.model }}'s backlog sooner."}

      - alert: TokenpaceMany429s
        expr: tokenpace_last_hour_429s > 0.01 * tokenpace_last_hour_calls + 10
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.model }}'s real quota is below its tpm, or something else shares it."}

      - alert: TokenpaceNearSpendCap
        expr: tokenpace_period_spend_usd > 0.9 * tokenpace_period_cap_usd
        labels: {severity: ticket}
        annotations: {summary: "Nine tenths of the deployment's spend cap are used."}

      - alert: TokenpaceHoldsTooSmall
        expr: tokenpace_hold_coverage_ratio < 0.8
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "Calls to {{ $labels.model }} often use more than was held for them."}

      - alert: TokenpaceConsumerLagging
        expr: tokenpace_unread_events > on (instance) group_left () tokenpace_unread_events_limit / 2
        labels: {severity: page}
        annotations: {summary: "Event consumer {{ $labels.consumer }} is on its way to losing billing events."}
