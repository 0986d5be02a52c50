"""Candidate faults, one family a file, and the search among them."""
