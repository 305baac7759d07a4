"""Finding and reading published model folders."""
