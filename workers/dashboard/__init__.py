"""One snapshot of the fleet, shown as a tab in Flower, as Prometheus series and by `tokenpace status`."""
