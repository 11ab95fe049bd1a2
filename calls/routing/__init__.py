"""Choosing a call's endpoint, model and tier. A route is one model at one endpoint."""
