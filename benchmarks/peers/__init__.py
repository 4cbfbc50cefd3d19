"""The cases in other libraries. Nothing here imports JAX, so it runs in the peers' environment."""
