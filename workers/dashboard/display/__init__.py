"""How a snapshot of the fleet is shown: as figures, tables, a chart and metrics."""
