from diffuse.optim.averages import mixing_weights

__all__ = ["mixing_weights"]
