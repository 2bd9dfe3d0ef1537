"""Trained models: their description, their stored weights, and sampling from them."""
