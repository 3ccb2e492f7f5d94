"""Running exported modules: `model.load`. Nothing here imports a compiler."""
