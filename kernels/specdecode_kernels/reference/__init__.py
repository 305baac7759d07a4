"""Plain torch. It is slow, since it keeps batch invariance by working on one row at a time."""
