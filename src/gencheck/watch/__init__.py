"""Judges live traffic, from a growing log or from a relay, and raises alarms."""
