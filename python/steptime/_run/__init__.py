"""Runs a script, in the process that the command starts and in that process's children."""
