"""Ask, score, diagnose, judge and follow up."""
