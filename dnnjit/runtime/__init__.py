"""Running a plan: buffers, variant packs, workspaces and launches."""
