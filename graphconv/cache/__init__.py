"""The plan caches: in memory for one process, and on disk across processes."""
