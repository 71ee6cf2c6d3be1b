"""Images in requests: fetching them, and holding them to the limits."""
