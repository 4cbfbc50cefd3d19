"""What keeps a scalar program intact on its way through XLA."""
