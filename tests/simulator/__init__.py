"""The PTX interpreter."""
