"""Exchanges to scores: from the local reference, a baseline or a remote engine."""
