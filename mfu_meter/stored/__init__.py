"""What is written to checkpoints and run folders, which every later release must open."""
