"""What several built-in tasks share."""
