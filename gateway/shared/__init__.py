"""What workers and instances share."""
