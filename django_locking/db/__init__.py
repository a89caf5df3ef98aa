"""What differs by database vendor, and every use of private API."""
