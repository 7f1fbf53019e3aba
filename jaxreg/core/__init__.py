"""What every fit shares: precision, checks, status, and passes over rows."""
