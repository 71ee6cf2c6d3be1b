"""What runs in a worker pod."""
