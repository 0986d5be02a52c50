"""The vocabulary: requests, exchanges, scores, findings, runs and errors."""
