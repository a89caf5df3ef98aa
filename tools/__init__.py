"""Scripts behind the Makefile. They need only the standard library."""
