"""The frontend: HTTP to token ids and back."""
