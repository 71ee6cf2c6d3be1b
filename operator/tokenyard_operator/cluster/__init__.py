"""All of the operator's I/O: the API server, and the frontends' status ports."""
