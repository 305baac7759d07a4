"""How a server and a router both treat their clients' connections."""

KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep idle connections, so that they close first."""
MAX_AGE_SECONDS = 5
"""A Service balances connections, so a new replica gets traffic only when clients connect again.
A connection this old is closed with its next response, which says so: no request can race that."""
CLIENT_LEFT = 499
"""The status that is logged for a request whose client has gone, as in nginx."""
QUIET_SECONDS = 1
"""A stopping server stays this long after a response, since its client may ask again at once."""
