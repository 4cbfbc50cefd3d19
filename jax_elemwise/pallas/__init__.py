"""The kernel route: from a description of a kernel to a Mosaic GPU custom call."""
