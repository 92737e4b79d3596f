"""Several GPUs: process groups, the other ranks, pipelines and launchers."""
