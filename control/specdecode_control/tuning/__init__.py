"""Chooses a policy from measurements: `window` → `evidence` → `search` → `tuner`. All pure."""
