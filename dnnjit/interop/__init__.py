"""Import paths that programs rely on. The code is in dnnjit.frontends."""
