"""Probing a language-model job."""
