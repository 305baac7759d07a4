"""The step loop: schedule, draft, forward, accept, commit."""
