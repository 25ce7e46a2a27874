"""Reads run directories, and writes their report pages and `trace.json`."""
