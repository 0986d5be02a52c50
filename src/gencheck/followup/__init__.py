"""What is done about a finding: try its fix, shrink its request, sample from the reference."""
