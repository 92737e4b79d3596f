"""Tools for replacing parts of torch and of other libraries."""
