from quality.shape_reading import read_scene

__all__ = ["read_scene"]
