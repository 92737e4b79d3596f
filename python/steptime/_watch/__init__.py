"""Hooks that tell the tracer about modules, passes, updates and batches."""
