"""The solver: its settings, rates and snapshots."""
