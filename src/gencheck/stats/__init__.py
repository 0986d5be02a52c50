"""Estimators and tests, on numpy alone."""
