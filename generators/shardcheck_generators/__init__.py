"""What to try: Hypothesis strategies for meshes, shardings, programs and whole cases."""
