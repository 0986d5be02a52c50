"""`conform` on real engines."""
