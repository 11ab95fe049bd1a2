# Example Prometheus rules for the series on Flower's /metrics. Change the thresholds to suit your traffic.
groups:
  - name: tokenpace
    rules:
      - alert: TokenpaceMetricsMissing
        expr: absent(tokenpace_redis_up)
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Flower is down or refuses Prometheus's login, so no other rule here can fire."}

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

      - alert: TokenpaceCallsFailing
        expr: tokenpace_limited_by{reason=~"failing"} == 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "Calls to {{ $labels.model }} fail for good. `tokenpace status` gives the cause."}

      - alert: TokenpaceUnanswered
        expr: tokenpace_limited_by{reason=~"unanswered"} == 1
        for: 2m
        labels: {severity: page}
        annotations: {summary: "The provider answers no call to {{ $labels.model }}."}

      - alert: TokenpaceEndpointClosed
        expr: tokenpace_endpoint_open == 0 and on (model) tokenpace_allowed_tokens_per_minute > 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.endpoint }} does not serve {{ $labels.model }}, and its other endpoints do."}

      - alert: TokenpaceTasksStuck
        expr: tokenpace_tasks_stuck > 0 and tokenpace_workers > 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Tasks are queued that none of the running workers can take."}

      - alert: TokenpaceWorkerOut
        expr: tokenpace_workers_out > 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "A worker has taken itself out, since its calls fail and the others' do not."}

      - alert: TokenpaceRedisFull
        expr: tokenpace_redis_refusing == 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "Redis is too full for new tasks."}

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

      - alert: TokenpaceSpendCapReached
        expr: tokenpace_period_cap_reached == 1
        labels: {severity: page}
        annotations: {summary: "The deployment's spend cap is reached, so every customer's calls are refused."}

      - alert: TokenpaceHoldsTooSmall
        expr: tokenpace_hold_coverage_ratio < 0.8
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "Calls to {{ $labels.model }} often use more than was held for them."}

      - alert: TokenpaceConsumerLagging
        expr: tokenpace_unread_events > on (instance) group_left () tokenpace_unread_events_limit / 2
        labels: {severity: page}
        annotations: {summary: "Event consumer {{ $labels.consumer }} is on its way to losing billing events."}
