"""Model families, each a staged forward over one batch type."""
