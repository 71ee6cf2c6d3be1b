"""What the parts share. Import the modules themselves: a frontend should not pay for pydantic."""
