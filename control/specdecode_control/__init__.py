"""What the operator and the runtime share. Only `wire` and `tokens` need outside libraries."""
