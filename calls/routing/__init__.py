"""Routes and their health, from which `routing_policy.py` chooses. A route is one model at one endpoint."""
