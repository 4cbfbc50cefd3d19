"""The `numpy`, `nn` and `scipy` modules. Folders of those names could hide the real packages."""
