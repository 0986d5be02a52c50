"""From exchanges to a verdict. Live runs, audits and lint all end here."""
