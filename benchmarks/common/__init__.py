"""What the scripts in several folders use."""
