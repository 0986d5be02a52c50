"""Recording a baseline, from the reference or from a trusted engine."""
