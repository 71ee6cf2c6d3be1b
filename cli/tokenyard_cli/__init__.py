"""The `tokenyard` command."""
