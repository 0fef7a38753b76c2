"""Multipliers in files. Readers return plain records, and writers take them."""
