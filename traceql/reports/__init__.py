"""Formatting only: every number here was computed by the analysis."""
