"""Loads runs, groups them into variants, and turns those into statistics, tables, figures and exported results."""
