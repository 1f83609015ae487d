"""Conversions of checkpoints that earlier releases wrote."""
