"""What people use instead of Statehouse."""
