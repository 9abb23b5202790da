"""Run many architectures against eager: ``python -m benchmarks.sweep``."""
