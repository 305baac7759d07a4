"""Building, laying out and accepting draft trees on the device, with no read by the host."""
