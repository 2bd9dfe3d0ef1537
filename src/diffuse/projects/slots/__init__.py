"""Slot Attention, and its invariant forms."""
